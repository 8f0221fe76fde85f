"""Prefill for servers: the chunked ops with a pool of states, and with the states before chosen tokens."""

import itertools
import random

import pytest
import torch
import triton

from helpers.cases import DTYPES, assert_same_bits, boundaries, remembering, with_tokens
from helpers.delta_calls import FUSED, GDN_FUSED, SMALL
from helpers.delta_rules import COMBA, GDN, KDA, RULES, each_rule
from helpers.promises import BACKEND, check_no_host_sync, check_nothing_is_copied, step
from helpers.serving import POOL_SIZE, check_served, index_tensor, served
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")

LENGTHS = [70, 0, 130, 64]  # chunks start at 0, 64; 70, 134, 198; and 200
# The sizes that Hopper's own kernels take.
each_model_call = pytest.mark.parametrize(
    ("rule", "options"), [(KDA, FUSED), (GDN, GDN_FUSED), (COMBA, {})], ids=["kda", "gdn", "comba"]
)
each_use = pytest.mark.parametrize("use", ["pool", "positions", "both"])


def small_case(rule=GDN, **options):
    return remembering(rule.case(**SMALL | options))


def used(use, state_indices, positions):
    return None if use == "positions" else state_indices, None if use == "pool" else positions


@each_use
@each_rule
def test_a_packed_batch(rule, use):
    check_served(rule, small_case(rule, lengths=LENGTHS), *used(use, [5, 1, 0, 7], [198, 0, 64, 200, 70, 134]))


@each_use
def test_rows_with_grouped_heads_and_values_first(use):
    case = small_case(batch=2, length=70, group=2, K=20, V=37, state_v_first=True)
    check_served(GDN, case, *used(use, [6, 2], [134, 70, 64, 128, 140]), index_type=torch.int32)


@each_rule
def test_segments(rule, short_segments):
    """Positions at the start of a segment and inside one, beside a sequence that is not segmented."""
    case = small_case(rule, lengths=[30, 200], state_v_first=rule is COMBA)
    check_served(rule, case, [4, 2], [30, 94, 222, 0, 158, 64])


@pytest.mark.parametrize("state_indices", [None, [-1, 3]])
def test_segments_of_two_chunks(state_indices, monkeypatch):
    monkeypatch.setattr(gattn.ops.common.segments, "MIN_SEGMENT_CHUNKS", 2)
    monkeypatch.setattr(gattn.ops.common.segments, "BREAK_EVEN", 1)
    check_served(GDN, small_case(batch=2, length=200), state_indices, [64, 192, 200, 264, 328, 392])


@pytest.mark.parametrize("state_indices", [[-1, 3], [POOL_SIZE, 2**31 - 1], [2**32 + 1, -(2**32)]])
@pytest.mark.parametrize("layout", [{"lengths": [70, 5]}, {"batch": 2, "length": 70}], ids=["packed", "rows"])
def test_padding_touches_no_state_and_gives_zeros(layout, state_indices):
    check_served(GDN, small_case(**layout), state_indices, [64, 70, 1])


def test_padding_may_hold_nan():
    case = small_case(lengths=[70, 5]) | {"ssm_state_indices": index_tensor([-1, 1])}
    case["state_positions"] = index_tensor([64, 70])
    poisoned = with_tokens(case, lambda x: torch.cat([x[:, :70] * torch.nan, x[:, 70:]], 1))
    assert_same_bits(served(GDN)(**poisoned), served(GDN)(**case))


def test_an_empty_sequence_may_name_the_state_of_another():
    check_served(GDN, small_case(lengths=[0, 9, 0]), [3, 3, 3])


@pytest.mark.parametrize("pool_type", [torch.bfloat16, torch.float16])
def test_a_16_bit_pool(pool_type):
    check_served(GDN, small_case(lengths=[70, 3]), [1, 0], [64, 0], pool_type)


def test_repeated_negative_and_bad_positions():
    case = small_case(lengths=[140, 0, 0]) | {"cu_seqlens": boundaries([128, 0, 5], start=3)}
    repeated, negative = [67, 3, 67, 131, 67, 3], [-1, -61, -(2**40)]
    bad = [0, 4, 64, 128, 136, 139, 140, 195, 2**31 - 1, 2**32 + 3]
    _, _, saved = check_served(GDN, case, None, repeated + negative + bad)
    assert torch.equal(saved[0], saved[2]) and saved[9:].isnan().all() and not saved[6:9].any()


@pytest.mark.skipif(DEVICE == "cuda", reason="a compiled kernel keeps its constants")
def test_a_position_past_the_scans_look_ahead(monkeypatch):
    monkeypatch.setattr(gattn.ops.common.scan, "LONGEST_RUN", triton.language.constexpr(2))
    check_served(GDN, small_case(length=330), None, [192, 320])


def test_the_end_of_the_last_sequence_is_no_position():
    case = small_case(lengths=[70]) | {"cu_seqlens": boundaries([64, 0])}
    assert check_served(GDN, case, [0, 1], [64])[2].isnan().all()


def test_boundaries_out_of_order_give_nan():
    case = small_case(lengths=[140, 0, 0]) | {"cu_seqlens": torch.tensor([0, 140, 5, 999], device=DEVICE)}
    found = served(GDN)(**case, ssm_state_indices=index_tensor([0, 1, -1]), state_positions=index_tensor([0, 64, 5]))
    assert found["out"].isnan().all() and found["saved"].isnan().all()


@pytest.mark.parametrize(
    ("layout", "state_indices"),
    [({"batch": 2, "length": 0}, [1, 2]), ({"lengths": [0, 0]}, [1, 2]), ({"lengths": []}, []), ({"batch": 0}, [])],
    ids=["no tokens", "empty documents", "no documents", "no rows"],
)
@each_use
def test_empty_inputs(use, layout, state_indices):
    check_served(GDN, GDN.case(**SMALL | layout), *used(use, state_indices, [0, -1]))


@pytest.mark.parametrize("state_indices", [None, [2]])
def test_no_positions(state_indices):
    check_served(GDN, small_case(length=5), state_indices, [])


def test_an_empty_pool():
    case = small_case(length=5)
    o, _ = GDN.chunk(**case | {"initial_state": case["initial_state"][:0]}, ssm_state_indices=index_tensor([0]))
    assert not o.any()


def test_documents_are_not_joined(monkeypatch):
    monkeypatch.setattr(gattn.ops.delta.joining, "NEVER_JOINED", 1)
    case = small_case(lengths=[5, 0, 70, 3], initial_state=None, output_final_state=False)
    check_served(GDN, case, None, [69, 5, 75, 64])


def test_a_saved_state_is_the_unrounded_final_state_of_its_prefix():
    case = GDN.case(length=70, heads=1, K=64, V=16)
    _, _, saved = GDN.chunk(**case, state_positions=index_tensor([64, 0]))
    _, final_state = GDN.chunk(**with_tokens(case, lambda x: x[:, :64]))
    assert torch.equal(saved, torch.cat([final_state, case["initial_state"]]))


def test_a_pool_gives_the_bits_of_a_gather_and_a_scatter():
    case = small_case(lengths=[70, 3])
    o, final_state = GDN.chunk(**case | {"initial_state": case["initial_state"].flip(0)})
    assert_same_bits(served(GDN)(**case), {"out": o, "state": final_state.flip(0)})


@pytest.mark.kernels_only
def test_the_pool_is_not_copied(short_segments):
    case = small_case(lengths=[200, 3]) | {"ssm_state_indices": index_tensor([1, 0])}
    check_nothing_is_copied(GDN.chunk, case | {"state_positions": index_tensor([64])})


@pytest.mark.kernels_only
def test_the_launches_that_each_argument_adds(monkeypatch):
    case, launches = small_case(lengths=[3, 3]), []
    GDN.chunk(**case)  # so that the probe of the interpreter is cached
    index = triton.runtime.jit.KernelInterface.__getitem__
    monkeypatch.setattr(
        triton.runtime.jit.KernelInterface, "__getitem__", lambda *call: launches.append(call) or index(*call)
    )
    counts = []
    for extra in ({}, {"ssm_state_indices": index_tensor([1, 0])}, {"state_positions": index_tensor([0] * 9)}):
        launches.clear()
        GDN.chunk(**case | extra)
        counts.append(len(launches))
    assert counts == [3, 4, 5]


def test_autograd_sees_that_the_pool_has_changed():
    case = small_case(length=3)
    product = case["initial_state"] * torch.ones((), device=DEVICE, requires_grad=True)
    GDN.chunk(**case, ssm_state_indices=index_tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("argument", ["ssm_state_indices", "state_positions"])
@each_rule
def test_a_gradient_is_refused(rule, argument):
    case = small_case(rule, length=3)
    o = rule.chunk(**case | {"v": case["v"].requires_grad_(), argument: index_tensor([0])})[0]
    with pytest.raises(RuntimeError, match="no autograd formula"):
        o.sum().backward()


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(seed, short_segments):
    draw, rule = random.Random(seed), list(RULES.values())[seed % 3]
    lengths = [draw.choice([0, 1, 63, 64, 65, 129, 200]) for _ in range(draw.randint(1, 3))]
    options = {"dtype": draw.choice(DTYPES), "state_v_first": draw.random() < 0.5, "V": draw.randint(16, 32)}
    case = remembering(rule.case(lengths=[*lengths, 1], seed=seed, **SMALL | options))
    state_indices = draw.choice([None, draw.sample(range(-1, POOL_SIZE + 1), len(lengths) + 1)])
    starts = list(itertools.accumulate(lengths, initial=0))
    positions = [draw.choice(starts) + draw.choice([0, 64, 64, 128, 192, 1, -64]) for _ in range(8)]
    check_served(rule, case, state_indices, positions)


@pytest.mark.kernels_only
def test_one_graph_updates_the_pool_for_any_lengths_and_positions():
    torch.compiler.reset()
    compiled = torch.compile(GDN.chunk, fullgraph=True, dynamic=True, backend=BACKEND)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths, positions in ([70, 61, 3, 7, 6], [64, 70, -1, 0, 0, 0, 0]), ([9, 66], [73, 9, 73, 0]):
            case = small_case(lengths=lengths) | {"state_positions": index_tensor(positions).contiguous()}
            pool = torch.cat([case["initial_state"]] * 2)
            case |= {"initial_state": pool, "ssm_state_indices": torch.arange(len(lengths), device=DEVICE) + 1}
            expected = served(GDN)(**case)
            o, _, saved = compiled(**case)
            assert_same_bits({"out": o, "state": pool, "saved": saved}, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [LENGTHS, [70, 0, 4000, 64]], ids=["whole", "segmented"])
@pytest.mark.parametrize("values_first", [False, True])
@each_use
@each_model_call
def test_a_models_sizes(rule, options, use, values_first, lengths):
    case = rule.case(lengths=lengths, K=128, V=128, state_v_first=values_first, **options)
    positions = [198, 0, 64, 70, 134, 198, -1, 71, 70 + 1024, 70 + 1088, 70 + 3968, sum(lengths) - 64]
    pool_type = torch.bfloat16 if values_first else torch.float32
    check_served(rule, case if options else remembering(case), *used(use, [5, 1, 0, -1], positions), pool_type)


def model_call(rule, options, use, lengths, state_indices, positions):
    state_indices, positions = used(use, state_indices, positions)
    indices = {"ssm_state_indices": index_tensor(state_indices), "state_positions": index_tensor(positions)}
    return rule.case(lengths=lengths, K=128, V=128, **options) | indices


@pytest.mark.gpu
@each_use
@each_model_call
def test_no_host_sync(rule, options, use):
    case = model_call(rule, options, use, LENGTHS, [3, 1, 0, -1], [134, 64, 134, -1])
    check_no_host_sync(served(rule), case, backward=False)


@pytest.mark.gpu
@pytest.mark.parametrize("first_length", [100, 4000], ids=["whole", "segmented"])
@each_use
@each_model_call
def test_a_captured_prefill_replays_with_other_boundaries_indices_and_positions(rule, options, use, first_length):
    case = model_call(rule, options, use, [first_length, 100, 100, 100], [0, 1, 2, 3], [0, 64, -1, -1])
    step(served(rule), case, backward=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(served(rule), case, backward=False)
    for lengths, state_indices, positions in [
        ([1, 0, first_length + 298, 1], [3, 2, 0, -1], [321, 65, 321, 1]),
        ([65, 65, 65, 205], [-1, 0, 3, 1], [129, 64, 387, -1]),
        ([30, 7, 0, 0], [2, 1, -1, -1], [30, -1, -1, 0]),
    ]:
        case["cu_seqlens"].copy_(boundaries(lengths))
        for name, values in {"ssm_state_indices": state_indices, "state_positions": positions}.items():
            if case[name] is not None:
                case[name].copy_(index_tensor(values))
        graph.replay()
        assert_same_bits(captured, step(served(rule), case, backward=False))
