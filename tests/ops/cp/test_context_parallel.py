"""Ranks that share a packed batch get, between them, what one process gets."""

import sys

import pytest
import torch
import torch.distributed as dist

from helpers import oracle, ranks
from helpers.cases import (
    TOKEN_INPUTS,
    assert_all_close,
    assert_close,
    assert_same_bits,
    boundaries,
    comba_case,
    conv_case,
    converted,
    kda_case,
    on_cpu,
    remembering,
    results,
    with_tokens,
)
from helpers.isolated import run
from helpers.promises import check_no_host_sync, check_refusal, step
from helpers.ranks import pretending
from helpers.support import DEVICE, ROOT, gattn


def joined(shards, scenario):
    """Tokens are put in order. States and the parameters' gradients are summed."""
    per_token = {"out", *(f"d{name}" for name in TOKEN_INPUTS)}
    order = torch.cat([scenario.tokens_of(rank, len(shards)) for rank in range(len(shards))]).argsort()
    return {
        name: torch.cat([shard[name] for shard in shards], 1)[:, order]
        if name in per_token
        else sum(shard[name].double() for shard in shards)
        for name in shards[0]
    }


def check_owners(shards, scenario):
    """Only the rank with a document's last token has its final state, and that with its first the initial gradient."""
    bounds = boundaries(scenario.lengths).tolist()
    holders = {token: rank for rank in range(len(shards)) for token in scenario.tokens_of(rank, len(shards)).tolist()}
    for name in shards[0].keys() & {"state", "dinitial_state"}:
        for n, count in enumerate(scenario.lengths):
            owners = [rank for rank, shard in enumerate(shards) if shard[name][n].any()]
            token = bounds[n + 1] - 1 if name == "state" else bounds[n]
            assert owners in ([], [holders.get(token)]) if count else len(owners) == 1, (name, n)


def check_gathers(gathers, scenario, case):
    """One each way for each run. The backward sends no transition, and neither depends on the length."""
    runs = 2 if scenario.layout == "zigzag" else 1
    if scenario.op == "conv":
        assert gathers == [4 * case["weight"].numel()] * (2 * runs if sum(scenario.lengths) else 0)
    else:
        key_size, (heads, value_size) = case["k"].shape[3], case["v"].shape[2:]
        forward, backward = 4 * heads * key_size * (key_size + value_size), 4 * heads * key_size * value_size
        assert gathers == [forward] * runs + [backward] * runs


@pytest.mark.parametrize("count", [2, 4])
def test_real_processes_match_the_oracle(count, tmp_path):
    run(sys.executable, "-m", ranks.__name__, str(count), tmp_path, cwd=ROOT / "tests")
    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in range(count)]
    for name, scenario in ranks.scenarios(count).items():
        case = scenario.case()
        upstream, dtype = ranks.upstream_gradients(case), next(iter(case.values())).dtype
        expected = results(ranks.OPS[scenario.op][1], converted(case, torch.Tensor.double), upstream=upstream)
        for group in (saved[::2], saved[1::2]) if scenario.interleaved else (saved,):
            shards, gathers = zip(*(each[name] for each in group), strict=True)
            try:
                assert_all_close(joined(shards, scenario), expected, dtype)
                check_owners(shards, scenario)
                for each in gathers:
                    check_gathers(each, scenario, case)
            except AssertionError as error:
                error.add_note(f"in the scenario {name!r}: {scenario}")
                raise


@pytest.mark.parametrize(("rank", "local"), [(0, [0, 3, 5]), (1, [0, 5]), (2, [0, 2, 5]), (3, [0, 5])])
def test_the_context_has_the_local_boundaries(rank, local):
    whole = boundaries([3, 0, 9, 3, 5, 0], dtype=torch.int64)
    with pretending(rank, 4):
        context = gattn.build_cp_context(whole, dist.group.WORLD, 4, whole.cpu())
        assert context.group is dist.group.WORLD
    assert context.cu_seqlens.tolist() == context.cu_seqlens_cpu.tolist() == local
    assert (context.cu_seqlens.dtype, context.cu_seqlens.device) == (torch.int32, whole.device)


@pytest.mark.parametrize(("rank", "local"), [(0, [0, 3, 5, 10]), (1, [0, 5, 7, 10])])
def test_a_zigzag_context_has_a_boundary_between_its_runs(rank, local):
    with pretending(rank, 2):
        context = gattn.build_cp_context(boundaries([3, 0, 9, 3, 5, 0]), None, layout="zigzag")
    assert context.cu_seqlens.tolist() == context.cu_seqlens_cpu.tolist() == local


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens": boundaries([3, 7])}, ValueError, "multiple of the group's 4 ranks, got 10"),
        ({"cu_seqlens": boundaries([4], start=4)}, ValueError, "must start at 0, got 4"),
        ({"cu_seqlens": boundaries([12, -4])}, ValueError, "must not decrease, got 8 after 12"),
        ({"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": boundaries([8])[None]}, ValueError, r"cu_seqlens must have shape \[N \+ 1\]"),
        ({"cu_seqlens_cpu": torch.tensor([0, 4, 8])}, ValueError, r"cu_seqlens_cpu must have shape \[2\]"),
        ({"layout": "striped"}, ValueError, "layout must be 'contiguous' or 'zigzag', got 'striped'"),
        ({"layout": "zigzag", "cu_seqlens": boundaries([12])}, ValueError, "twice the group's 4 ranks, got 12"),
        ({"group": 0}, TypeError, "group must be a ProcessGroup"),
        ({"ranks": 4}, TypeError, "ranks"),
    ],
)
def test_a_bad_context_is_refused(change, error, message):
    with pretending(1, 4), pytest.raises(error, match=message):
        gattn.build_cp_context(**{"cu_seqlens": boundaries([8]), "group": None} | change)


def test_a_context_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        gattn.build_cp_context(boundaries([8]), None)


@pytest.mark.parametrize(("op", "_", "make"), ranks.OPS.values(), ids=ranks.OPS)
def test_a_wrong_shard_is_refused_before_any_collective(op, _, make, monkeypatch):
    monkeypatch.setattr(dist, "all_gather", lambda *_: pytest.fail("a collective started"))
    with pretending(1, 4):
        context = {"cp_context": gattn.build_cp_context(boundaries([3, 9]), None)}
        elsewhere = {
            "cp_context": gattn.build_cp_context(boundaries([3, 9]).to("meta"), None, None, boundaries([3, 9]))
        }
        for case, message in [
            (make(batch=1, length=12) | context, r"this rank's shard, of shape \[1, 3, ...\], got \[1, 12"),
            (make(batch=2, length=3) | context, r"of shape \[1, 3, ...\], got \[2, 3"),
            (make(batch=1, length=3) | context, r"initial_state must have shape .* = \[2, "),
            (make(batch=1, length=3) | elsewhere, "cp_context must be built from cu_seqlens on .*, got meta"),
        ]:
            check_refusal(op, case, ValueError, message, monkeypatch)


@pytest.mark.parametrize(("op", "_", "make"), ranks.OPS.values(), ids=ranks.OPS)
def test_offsets_beside_a_context_must_agree_with_it(op, _, make, no_interpreter):
    """On the CPU, since a failed assertion on a GPU would end every later test of the process."""
    case, whole = on_cpu(make(batch=1, length=3, initial_state=None)), torch.tensor([0, 1, 3, 12])
    with pretending(0, 4):
        case["cp_context"] = context = gattn.build_cp_context(whole, None)
        for same in (whole, whole.int(), context.cu_seqlens, context.cu_seqlens.long()):
            assert torch.equal(op(**case, cu_seqlens=same)[0], op(**case)[0])
        for other, error in (([0, 3], ValueError), ([0, 2, 3], RuntimeError)):
            with pytest.raises(error, match="with cp_context, cu_seqlens must be None, the context's, or"):
                op(**case, cu_seqlens=torch.tensor(other))


@pytest.mark.parametrize("on_reference", [False, True])
def test_intermediate_states_continue_from_the_earlier_ranks(on_reference, request):
    """The pretended ranks hold the same tokens, so the third sees them for the third time."""
    case = remembering(kda_case(length=40, heads=1, V=24, initial_state=None))
    if on_reference:
        request.getfixturevalue("no_interpreter")
        case = on_cpu(case)
    with pretending(2, 4):
        context = gattn.build_cp_context(boundaries([160]).to(case["q"].device), None)
        states = gattn.chunk_kda(**case, cp_context=context, return_intermediate_states=True, chunk_size=32)[2]
    for index, stop in enumerate([80, 112]):
        expected = oracle.kda(**with_tokens(case, lambda x, stop=stop: torch.cat([x, x, x], 1)[:, :stop]))[1]
        assert_close(states[:, index], expected, 6e-3)


def test_another_documents_nan_does_not_spread(monkeypatch):
    """Rank 1's document runs from rank 0 to rank 2. The transitions that those send are of no use to it."""
    gather = dist.all_gather

    def gather_nans(outputs, x, group):
        gather(outputs, x, group)
        outputs[3].fill_(torch.nan)
        if x.shape[3] > 24:
            outputs[0][..., :-24], outputs[2][:] = torch.nan, torch.nan

    monkeypatch.setattr(dist, "all_gather", gather_nans)
    with pretending(1, 4):
        context = gattn.build_cp_context(boundaries([25, 15]), None)
        case = comba_case(length=10, heads=1, V=24, initial_state=None, cp_context=context)
        assert all(x.isfinite().all() for x in results(gattn.chunk_comba, case).values())


@pytest.mark.gpu
@pytest.mark.parametrize("make", [comba_case, conv_case])
def test_a_step_does_not_sync_and_can_be_captured_with_nccl(make, tmp_path):
    """One card allows NCCL only a group of one rank."""
    op, case = gattn.chunk_comba if make is comba_case else gattn.causal_conv1d, make(lengths=[100, 30])
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=torch.device(DEVICE, 0))
    try:
        expected = step(op, case, backward=True)
        case["cp_context"] = gattn.build_cp_context(case.pop("cu_seqlens"), None)
        check_no_host_sync(op, case, backward=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step(op, case, backward=True)
        graph.replay()
        assert_same_bits(captured, expected)
        del graph
    finally:
        dist.destroy_process_group()
