"""Long sequences that are segmented to fill the card give what whole ones give."""

import itertools
import logging
import random

import pytest
import torch
import triton
import triton.language as tl

from helpers import oracle
from helpers.cases import (
    DTYPES,
    assert_all_close,
    assert_close,
    assert_same_bits,
    boundaries,
    check,
    comba_case,
    kda_case,
    remembering,
    results,
    with_tokens,
)
from helpers.delta_calls import HEAD_SIZES
from helpers.delta_rules import each_rule, each_scalar_gate_rule
from helpers.promises import BACKEND, check_fullgraph, check_no_host_sync, check_registration, step
from helpers.support import DEVICE, gattn

segments, Sequences = gattn.ops.common.segments, gattn.ops.utils.sequences.Sequences


@pytest.fixture
def segmented(caplog):
    """The test must have segmented a sequence."""
    gattn.ops.utils.launch.log_once.cache_clear()
    caplog.set_level(logging.INFO, "gattn")
    yield
    assert any("segments of long sequences" in record.message for record in caplog.get_records("call"))


@pytest.mark.parametrize(
    ("batch", "length", "heads", "count"),
    [
        (1, 65536, 8, 8),
        (2, 65536, 8, 4),
        (1, 10**6, 1, 32),
        (1, 4096, 2, 4),
        (1, 8192, 32, 1),
        (8, 8192, 8, 1),
        (1, 3072, 1, 1),
    ],
)
def test_the_shapes_choose_the_segments(batch, length, heads, count):
    plan = segments.plan_segments(Sequences(batch, length, None), programs=2 * heads, ends=0)
    assert (1 if plan is None else -(-length // plan.length)) == count


def test_short_documents_take_no_rows_of_summaries():
    few, many = (Sequences(1, 65536, torch.zeros(count + 1)) for count in (2, 5000))
    for ends in (0, 1):
        plan = segments.plan_segments(many, programs=16, ends=ends)
        assert plan.rows(many) == plan.rows(few) <= 18


@pytest.mark.parametrize(
    ("batch", "length", "heads", "count"),
    [(1, 65536, 8, 17), (1, 8192, 32, 5), (1, 10**6, 1, 33), (1, 1153, 1, 4), (1, 1152, 1, 1), (8, 8192, 32, 1)],
)
def test_the_shapes_choose_the_leading_segments(batch, length, heads, count):
    plan = segments.plan_segments(Sequences(batch, length, None), heads, ends=0, fused=True, leads=True)
    assert (1 if plan is None else -(-length // plan.length)) == count


@triton.jit
def rows_kernel(found, plan, cu_seqlens, sequences, length, SEGMENTS_OF: tl.constexpr):
    n = tl.program_id(0)
    count, summarised, row = SEGMENTS_OF(n, plan, cu_seqlens, sequences, length)
    tl.store(found + 2 * n, row)
    tl.store(found + 2 * n + 1, tl.where(summarised, row + count, row))


@pytest.mark.parametrize(
    "kind",
    [
        {"ends": 0},
        {"ends": 1},
        *({"ends": n, "fused": True} for n in (0, 1)),
        {"ends": 0, "fused": True, "leads": True},
    ],
    ids=str,
)
def test_rows_of_summaries_are_apart_and_in_bounds(kind, monkeypatch):
    """The tightest packings have documents just long enough to be segmented, which start just before a multiple."""
    pick, most = random.Random(0), 0
    for _ in range(60):
        monkeypatch.setattr(segments, "BREAK_EVEN", pick.choice([2, 3, 3]))
        length, programs = pick.randrange(1, 40000), pick.choice([1, 2, 8, 16, 40])
        if (plan := segments.plan_segments(Sequences(1, length, None), programs, **kind)) is None:
            continue
        sizes = [
            0,
            1,
            plan.length - 1,
            plan.longest,
            plan.longest + 1,
            plan.longest + 1,
            plan.longest + plan.length + 1,
        ]
        ends = [0]
        while ends[-1] < length:
            ends.append(min(ends[-1] + pick.choice([*sizes, pick.randrange(2 * plan.longest)]), length))
        cu_seqlens = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
        found = cu_seqlens.new_empty(len(ends) - 1, 2)
        rows_kernel[(len(found),)](found, plan, cu_seqlens, len(found), length, segments.segments_of)
        rows = [(first, stop) for first, stop in found.tolist() if first < stop]
        edges = [0, *itertools.chain(*rows), plan.rows(Sequences(1, length, cu_seqlens))]
        assert edges == sorted(edges), (plan, ends)
        most = max(most, len(rows))
    assert most > 4


@triton.jit
def chains_kernel(found, plan, cu_seqlens, sequences, length, SEQUENCE_OF_CHAIN: tl.constexpr):
    n, exists = SEQUENCE_OF_CHAIN(tl.program_id(0), plan, cu_seqlens, sequences, length)
    tl.store(found + tl.program_id(0), tl.where(exists, n, -1))


@pytest.mark.parametrize("seed", range(8))
def test_each_long_document_has_one_chain_of_merges(seed):
    pick, plan, chain = random.Random(seed), segments.Segments(64, 192, 0), gattn.ops.cp.chain
    lengths = [193, *pick.choices([0, 0, 1, 191, 192, 193, 384, 385, 700], k=12), *[0] * pick.choice([0, 500])]
    pick.shuffle(lengths)
    sequences = Sequences(1, sum(lengths) + pick.choice([0, 300]), boundaries(lengths))
    found = torch.empty(chain.count_chains(range(len(lengths)), sequences, plan), dtype=torch.int32, device=DEVICE)
    chains_kernel[(len(found),)](found, plan, *sequences.kernel_arguments, chain.sequence_of_chain)
    long = [n for n, length in enumerate(lengths) if length > plan.longest]
    assert [n for n in found.tolist() if n in long] == long
    assert len(found) <= sequences.length // plan.longest + 1 and found.max() < len(lengths)


@each_rule
def test_a_segmented_sequence(rule, short_segments, segmented):
    rule.check(remembering(rule.case(length=200, heads=1, V=40)))


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "length": 193, "initial_state": None, "output_final_state": False},
        {"lengths": [30, 193, 0, 70], "state_v_first": True},
        pytest.param({"lengths": [200, 256], "group": 2}, marks=pytest.mark.thorough),
    ],
    ids=["rows without states", "packed", "two long ones, grouped"],
)
@each_scalar_gate_rule
def test_layouts(rule, options, short_segments, segmented):
    rule.check(remembering(rule.case(heads=1, V=40, **options)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("K", "V"), HEAD_SIZES)
def test_head_sizes(K, V, dtype, monkeypatch, segmented):
    monkeypatch.setattr(segments, "MIN_SEGMENT_CHUNKS", 4)  # enough chunks to wrap around each pipeline's stages
    # While a state lasts, a head's dg is nearly one number, which can be small by chance. So its norm is over eight.
    monkeypatch.setattr(segments, "MULTIPROCESSORS", 1000)  # which then still don't fill the card
    case = remembering(comba_case(length=800, heads=8, K=K, V=V, dtype=dtype))
    check(gattn.chunk_comba, oracle.comba, case)
    check(gattn.chunk_comba, oracle.comba, case, backward=False)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_random_documents(seed, short_segments, segmented):
    pick = random.Random(seed)
    lengths = pick.sample([0, 1, 63, 64, 192, 193, pick.randrange(194, 400)], 5) + [pick.randrange(194, 300)]
    pick.shuffle(lengths)
    case = comba_case(lengths=lengths, heads=1, V=40, seed=seed, dtype=pick.choice(DTYPES))
    check(gattn.chunk_comba, oracle.comba, remembering(case))


@each_scalar_gate_rule
def test_later_tokens_and_other_documents_change_no_bits(rule, short_segments, segmented):
    case = remembering(rule.case(lengths=[5, 200], heads=1, V=40))
    changed = with_tokens(case, torch.clone)
    changed["v"][:, 150:] *= 1e6
    changed["g"][:, 150:], changed["k"][:, :5] = -torch.inf, torch.nan
    assert torch.equal(rule.chunk(**changed)[0][:, 5:150], rule.chunk(**case)[0][:, 5:150])


def test_intermediate_states(short_segments, segmented):
    case = remembering(kda_case(length=193, heads=1, V=40))
    states = gattn.chunk_kda(**case, return_intermediate_states=True, chunk_size=32)[2]
    for index in (1, 2, 6):
        assert_close(states[:, index], oracle.kda(**with_tokens(case, lambda x, n=index: x[:, : 32 * n]))[1], 6e-3)


def test_boundaries_outside_the_tensor_or_out_of_order_stay_in_bounds(short_segments, segmented):
    def between_nans(x):
        return torch.cat([torch.full_like(x, torch.nan), x, torch.full_like(x, torch.nan)], 1)[:, 193:386]

    case = with_tokens(comba_case(lengths=[190, 3], heads=1, V=40), between_nans)
    case["cu_seqlens"] = torch.tensor([-5, 999, 7], dtype=torch.int32, device=DEVICE)
    assert gattn.chunk_comba(**case)[1].isfinite().all()


@each_scalar_gate_rule
def test_a_segmented_call_compiles_whole(rule, monkeypatch, segmented):
    monkeypatch.setattr(segments, "BREAK_EVEN", 0)  # so that even a few tokens are summarised
    case = rule.case(length=9, heads=1, V=40)
    check_registration(rule.chunk, case, backward=True)
    check_fullgraph(rule.chunk, case, backward=True)


@pytest.mark.gpu
def test_two_graphs_support_every_packed_length(segmented):
    torch.compiler.reset()
    compiled = torch.compile(gattn.chunk_comba, fullgraph=True, dynamic=True, backend=BACKEND)
    with torch._dynamo.config.patch(recompile_limit=2):
        for lengths in ([70, 61, 3, 7, 6], [5000, 9, 2], [3, 0, 66], [3, 9000], [40000, 5, 7, 1]):
            case = comba_case(lengths=lengths, heads=4, K=128, V=128)
            assert_same_bits(results(compiled, case), results(gattn.chunk_comba, case))


@pytest.mark.gpu
def test_a_captured_step_replays_with_other_documents_segmented(segmented):
    case = remembering(comba_case(lengths=[2000, 2000, 2000, 2000], heads=4, K=128, V=128))
    check_no_host_sync(gattn.chunk_comba, case, backward=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(gattn.chunk_comba, case, backward=True)
    for lengths in ([1, 0, 7998, 1], [3500, 65, 4000, 35], [30, 7, 0, 0]):
        case["cu_seqlens"].copy_(boundaries(lengths))
        graph.replay()
        assert_same_bits(captured, step(gattn.chunk_comba, case, backward=True))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{"length": 4200}, {"lengths": [100, 3300, 800]}], ids=str)
@each_rule
def test_a_long_layer_is_right_and_repeats(rule, layout, segmented):
    op, case = rule.chunk, remembering(rule.case(heads=2, K=128, V=128, **layout))
    first = rule.check(case)
    for _ in range(10):
        assert_same_bits(results(op, case), first)
        assert torch.equal(op(**case)[0], first["out"])


@pytest.mark.large
@each_rule
def test_a_million_tokens_segmented_and_whole(rule, monkeypatch, segmented):
    """No oracle is quick enough. The last output still depends on the first state, and its gradient on that output."""
    op, make, length = rule.chunk, rule.case, 10**6
    case = with_tokens(make(length=10**4, heads=2, K=128, V=128), lambda x: x.repeat(1, 100, *[1] * (x.ndim - 2)))
    case = remembering(case)
    upstream = {"out": case["v"].flip(1), "state": case["initial_state"].flip(2)}
    actual = results(op, case, upstream=upstream)
    monkeypatch.setattr(segments, "BREAK_EVEN", length)
    assert_all_close(actual, results(op, case, upstream=upstream), torch.bfloat16)
    assert (actual["state"] - op(**case | {"initial_state": None})[1]).norm() > 0.1 * actual["state"].norm()
