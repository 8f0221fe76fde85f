"""Kinds of input that have broken other libraries. Graphs and recompiles, and the state pool, have their own files."""

from functools import partial

import pytest
import torch

from helpers import oracle
from helpers.cases import (
    DTYPES,
    TOKEN_INPUTS,
    assert_all_close,
    assert_close,
    assert_same_bits,
    at_the_end,
    boundaries,
    check,
    comba_case,
    conv_case,
    converted,
    fused_slice,
    gdn_case,
    kda_case,
    misaligned,
    poisoned_memory,
    relative_error,
    results,
    reversed_dimensions,
    sampler,
    time_innermost,
    with_tokens,
)
from helpers.delta_calls import GDN_FUSED, repeated_key_case
from helpers.delta_rules import COMBA, GDN, KDA, RULES, each_form, each_fused_gate_rule, each_rule
from helpers.promises import check_another_gpu, check_device_guards, check_nothing_is_copied
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")


def small_comba_case(**options):
    return comba_case(**{"heads": 1, "V": 32} | options)


def grouped_gdn_case(**options):
    return gdn_case(**{"heads": 1, "group": 2, "V": 32} | options)


def gluon_case(make=kda_case, **options):
    """With the head size for which Hopper has kernels of its own in both directions."""
    return make(**{"K": 128, "V": 128} | options)


# op, oracle, inputs, whether it has a backward
OPS = {
    "chunk": (gattn.chunk_kda, oracle.kda, lambda **options: kda_case(**{"V": 32} | options), True),
    "recurrent": (gattn.fused_recurrent_kda, oracle.kda, lambda **options: kda_case(**{"V": 32} | options), False),
    "comba": (gattn.chunk_comba, oracle.comba, small_comba_case, True),
    "recurrent comba": (gattn.fused_recurrent_comba, oracle.comba, small_comba_case, False),
    "gdn": (GDN.chunk, GDN.oracle, grouped_gdn_case, True),
    "recurrent gdn": (GDN.recurrent, GDN.oracle, grouped_gdn_case, False),
    "conv": (gattn.causal_conv1d, oracle.conv, conv_case, True),
}
CHUNKED = {name: (rule.chunk, rule.oracle, rule.case) for name, rule in RULES.items()}
GLUON = {f"Gluon {name}": (rule.chunk, rule.oracle, partial(gluon_case, rule.case)) for name, rule in RULES.items()}
each_op = pytest.mark.parametrize(
    ("op", "expected_op", "make", "backward"),
    [*OPS.values(), *(pytest.param(*each, True, marks=pytest.mark.gpu) for each in GLUON.values())],
    ids=[*OPS, *GLUON],
)
each_family = pytest.mark.parametrize(("op", "expected_op", "make"), CHUNKED.values(), ids=CHUNKED)
each_chunked = pytest.mark.parametrize(
    ("op", "expected_op", "make"),
    [*CHUNKED.values(), *(pytest.param(*each, marks=pytest.mark.gpu) for each in GLUON.values())],
    ids=[*CHUNKED, *GLUON],
)
each_fused_gate = pytest.mark.parametrize(
    ("rule", "options"),
    [
        pytest.param(KDA, {}, id="kda"),
        pytest.param(KDA, {"lower_bound": -5.0}, id="kda, bounded"),
        pytest.param(KDA, {"K": 128}, id="Gluon", marks=pytest.mark.gpu),
        pytest.param(KDA, {"K": 128, "lower_bound": -5.0}, id="Gluon, bounded", marks=pytest.mark.gpu),
        pytest.param(GDN, GDN_FUSED, id="gdn"),
        pytest.param(GDN, GDN_FUSED | {"K": 128}, id="Gluon gdn", marks=pytest.mark.gpu),
    ],
)
each_kda = pytest.mark.parametrize("op", [gattn.chunk_kda, gattn.fused_recurrent_kda], ids=["chunk", "recurrent"])


@pytest.mark.parametrize("dtype", DTYPES)
@each_kda
def test_strong_gates_among_weak_ones(op, dtype):
    check_strong_gates(op, kda_case(length=140, heads=1, dtype=dtype))


@pytest.mark.gpu
def test_strong_gates_among_weak_ones_in_gluon():
    check_strong_gates(gattn.chunk_kda, gluon_case(length=140, heads=1))


def check_strong_gates(op, case):
    draw = sampler(3)(*case["g"].shape)
    for threshold, gate in [(0.8, -6), (1.2, -20), (1.6, -1000), (2.0, -torch.inf)]:
        case["g"][..., 8:][draw[..., 8:] > threshold] = gate
    case["g"][:, 100] = -torch.inf
    found = check(op, oracle.kda, case, backward=op is gattn.chunk_kda)
    if "dg" in found:
        assert not found["dg"][case["g"] <= -1000].any()


@pytest.mark.parametrize("gate", [0, -6, -20, -1000, -torch.inf])
@each_chunked
def test_one_gate_everywhere(op, expected_op, make, gate):
    # With a strong gate, dbeta is nearly all in the last token, where it is one sum for each head.
    case = make(heads=1 if DEVICE == "cpu" else 8)
    case["g"][:] = gate
    check(op, expected_op, case)


@each_fused_gate
def test_infinite_raw_gates(rule, options):
    case = rule.case(length=32, **options | {"use_gate_in_kernel": True})
    case["g"][:, 9::20], case["g"][:, 11::20] = 1e4, -1e4
    finite, decoded = rule.check(case), rule.check(case, "recurrent")
    case["g"][:, 9::20], case["g"][:, 11::20] = torch.inf, -torch.inf
    assert_same_bits(results(rule.chunk, case), finite)
    assert_same_bits(results(rule.recurrent, case, backward=False), decoded)


@each_fused_gate
def test_a_rate_that_overflows_saturates_its_heads_gate(rule, options):
    case = rule.case(length=32, **options | {"use_gate_in_kernel": True})
    case["A_log"][1], heads = 100, len(case["A_log"])
    found = rule.check(case)
    assert not (found["dg"][:, :, 1].any() or found["dA_log"][1] or found["ddt_bias"].view(heads, -1)[1].any())
    case["g"][:, 5, 1], case["dt_bias"].view(heads, -1)[1] = 0, 0  # the rate then multiplies an exact zero
    for op in (rule.chunk, rule.recurrent):
        check(op, rule.oracle, case, backward=False)


@each_form
@each_fused_gate_rule
def test_a_fused_gate_with_no_rate_and_no_bound_has_a_rate_of_one(rule, form):
    case, backward = rule.case(length=32, use_gate_in_kernel=True), form == "chunk"
    with_rate = converted(case | {"A_log": torch.zeros_like(case["A_log"])}, torch.Tensor.double)
    expected = results(rule.oracle, with_rate, backward)
    expected.pop("dA_log", None)
    assert_all_close(results(getattr(rule, form), case | {"A_log": None}, backward), expected, torch.bfloat16)


@each_fused_gate_rule
def test_weak_gates_keep_their_history(rule):
    """A state that only decays, by gates too weak for 1 + exp(x) in fp32 or for a normal fp16 number."""
    length = 65536 if DEVICE == "cuda" else 512
    case = rule.case(length=length, heads=1, dtype=torch.float32)
    case |= {"use_gate_in_kernel": True, "A_log": 18 - torch.tensor([length], device=DEVICE).log()}
    case["g"][:], case["beta"][:] = -18, 0
    assert_close(rule.chunk(**case)[1], case["initial_state"].double() / torch.e, 2e-3)


@pytest.mark.parametrize("noise", [0, pytest.param(0.05, marks=pytest.mark.thorough)])
@each_family
def test_repeated_key(op, expected_op, make, noise):
    """Each output is a sum of 64 terms that nearly cancel, so 16-bit rounding counts about eight times.

    test_against_fla.py holds the same inputs to fla's errors.
    """
    case = repeated_key_case(16384 if DEVICE == "cuda" else 192, noise, make)
    found = results(op, case)
    expected = results(expected_op, converted(case, torch.Tensor.double))
    assert all(x.isfinite().all() for x in found.values())
    for name in ("out", "dv", "dbeta"):
        assert relative_error(found[name], expected[name]) < 2.5e-2, name


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("boundary", [1, 7, 24, 47, 77])
@each_chunked
def test_later_tokens_do_not_change_earlier_bits(op, expected_op, make, boundary, normalize):
    case, other = (make(heads=1, seed=seed, use_qk_l2norm_in_kernel=normalize) for seed in range(2))
    other["g"] *= 1e4
    other["g"][:, boundary::5], other["v"] = -torch.inf, other["v"] * 1e6
    changed = {
        name: torch.cat([case[name][:, :boundary], other[name][:, boundary:]], 1) for name in TOKEN_INPUTS & case.keys()
    }
    assert torch.equal(op(**case | changed)[0][:, :boundary], op(**case)[0][:, :boundary])


@pytest.mark.parametrize("length", [0, 1, 63, 65])
@each_op
def test_short_sequences(op, expected_op, make, backward, length):
    # dbeta and a scalar gate's dg are one sum of both signs for a token and head. Alone, it can be near 0 by chance.
    heads = {"heads": 8} if op in (KDA.chunk, COMBA.chunk, GDN.chunk) and length == 1 else {}
    check(op, expected_op, make(batch=1, length=length, **heads), backward)


@pytest.mark.parametrize("layout", [{"batch": 0}, {"lengths": [0, 0]}, {"lengths": []}], ids=str)
@each_op
def test_no_tokens_at_all(op, expected_op, make, backward, layout):
    check(op, expected_op, make(**layout), backward)


@each_op
def test_an_empty_sequence_passes_its_state_and_gradient_through(op, expected_op, make, backward):
    case, empty = make(lengths=[0, 5, 0, 0, 1, 0]), [0, 2, 3, 5]
    found = check(op, expected_op, case, backward)
    assert torch.equal(found["state"][empty], case["initial_state"][empty])
    if backward:
        expected = results(expected_op, case)["dinitial_state"]
        assert torch.equal(found["dinitial_state"][empty], expected[empty])


@pytest.mark.parametrize(
    "covered",
    [pytest.param(([4, 7], 0), marks=pytest.mark.thorough), ([4, 7], 3), ([], 5)],
    ids=["tail", "head and tail", "everything"],
)
@each_op
def test_uncovered_tokens_give_zeros(op, expected_op, make, backward, covered):
    lengths, start = covered
    case = make(batch=1, length=80) | {"cu_seqlens": boundaries(lengths, start, torch.int64), "initial_state": None}
    found = check(op, expected_op, case, backward)
    outside = torch.ones(80, dtype=torch.bool)
    outside[start : start + sum(lengths)] = False
    assert not any(x[:, outside].any() for name, x in found.items() if name == "out" or name[1:] in TOKEN_INPUTS)
    for name in TOKEN_INPUTS & case.keys():
        case[name][:, outside] = torch.nan
    assert_same_bits(results(op, case, backward), found)


@each_fused_gate
def test_nan_in_uncovered_tokens_does_not_reach_the_gates_parameters(rule, options):
    """Their gradients are summed over the grid's chunks, of which only the first has tokens."""
    case = rule.case(length=70, initial_state=None, **options | {"use_gate_in_kernel": True})
    case["cu_seqlens"] = boundaries([29, 0], start=3)
    found = rule.check(case)
    for name in TOKEN_INPUTS & case.keys():
        case[name][:, :3], case[name][:, 32:] = torch.nan, torch.nan
    with poisoned_memory():
        assert_same_bits(results(rule.chunk, case), found)


@each_fused_gate
def test_the_gates_parameters_get_zeros_from_no_tokens(rule, options):
    found = rule.check(rule.case(lengths=[0, 0], **options | {"use_gate_in_kernel": True}))
    assert not (found["dA_log"].any() or found["ddt_bias"].any())


@each_op
def test_boundaries_outside_the_tensor_are_clamped(op, expected_op, make, backward):
    case = make(lengths=[24, 37])
    wild = case | {"cu_seqlens": torch.tensor([-(2**40), 24, 2**40], device=DEVICE)}
    assert_all_close(results(op, wild, backward), results(expected_op, case, backward), torch.bfloat16)


@each_op
def test_boundaries_out_of_order_stay_in_bounds(op, expected_op, make, backward):
    """The results mean nothing, but the inputs lie between NaNs, which a read past either end would bring in."""

    def between_nans(x):
        return torch.cat([torch.full_like(x, torch.nan), x, torch.full_like(x, torch.nan)], 1)[:, 9:18]

    case = with_tokens(make(lengths=[3, 3, 3]), between_nans)
    case["cu_seqlens"] = torch.tensor([0, 99, -5, 9], dtype=torch.int32, device=DEVICE)
    assert results(op, case, backward)["state"].isfinite().all()


@pytest.mark.parametrize(
    "bounds", [[0, 3, 9, 0, 0], [0, 7, 3, 9], [0, 7, 3] + [9] * 70], ids=["zeros", "overlap", "many"]
)
@pytest.mark.parametrize("name", ["chunk", "comba", "gdn", "conv"])
def test_boundaries_out_of_order_give_nan(name, bounds):
    op, _, make, _ = OPS[name]
    case = make(batch=1, length=9, initial_state=None, output_final_state=False)
    assert op(**case, cu_seqlens=torch.tensor(bounds, dtype=torch.int32, device=DEVICE))[0].isnan().all()


@torch.inference_mode()
def test_boundaries_out_of_order_give_nan_beside_the_intermediate_states():
    _, _, make, _ = OPS["chunk"]
    case = make(batch=1, length=9, initial_state=None, output_final_state=False)
    bounds = torch.tensor([0, 7, 3, 9], dtype=torch.int32, device=DEVICE)
    assert gattn.chunk_kda(**case, cu_seqlens=bounds, return_intermediate_states=True)[0].isnan().all()


@each_fused_gate_rule
def test_gate_parameters_without_the_fused_gate_are_not_dropped_in_silence(rule):
    with pytest.warns(UserWarning, match="A_log and dt_bias have no effect without use_gate_in_kernel"):
        rule.chunk(**rule.case(length=3), A_log=torch.zeros(2, device=DEVICE))


@pytest.mark.parametrize(
    "relayout", [fused_slice, misaligned, reversed_dimensions, pytest.param(time_innermost, marks=pytest.mark.thorough)]
)
@each_op
def test_strides(op, expected_op, make, backward, relayout):
    options = {"use_gate_in_kernel": True, "A_log": None, "lower_bound": -2} if expected_op is oracle.kda else {}
    check(op, expected_op, converted(make(batch=2, length=20, **options), relayout), backward)


@each_op
def test_expanded_inputs_and_gradients(op, expected_op, make, backward):
    case = converted(make(batch=2, length=20), lambda x: x[:1].expand(x.shape).requires_grad_(backward))
    leaves = [x for x in case.values() if torch.is_tensor(x)]

    def run(function):
        o, state = function(**case)
        return o, state, *(torch.autograd.grad(o.sum() + state.sum(), leaves) if backward else ())

    for actual, expected in zip(run(op), run(expected_op), strict=True):
        assert_close(actual, expected, 1e-2)


@pytest.mark.kernels_only
@each_op
def test_a_slice_of_a_fused_projection_is_not_copied(op, expected_op, make, backward):
    case = with_tokens(make(batch=2, length=20, output_final_state=False), fused_slice)
    check_nothing_is_copied(op, case)


def assert_last_rows_match(op, tail, whole, do=None):
    """`whole` ends in the tokens of `tail`, and its results there must be the tail's own."""

    def run(case):
        leaves = {name: case[name].detach().requires_grad_(do is not None) for name in TOKEN_INPUTS & case.keys()}
        out, state = op(**case | leaves)
        found = {"out": out.detach()}
        if do is not None:
            gradients = torch.autograd.grad(out, list(leaves.values()), case[do])
            found |= dict(zip(leaves, gradients, strict=True))
        return {name: x[-1:, -69:].clone() for name, x in found.items()} | {"state": state[-1:].detach()}

    assert_same_bits(run(whole), run(tail))


def ending(make, batch, group=1):
    """69 tokens that start a chunk and forget the past, and a B × 17,477 × 64 × 128 batch that ends in them."""
    tail = make(length=69, heads=64 // group, group=group, K=128, V=128, initial_state=None)
    tail["g"] = tail["g"].bfloat16()
    tail["g"][:, 0] = -torch.inf
    aliases = tail.keys() & ({"q", "v", "p"} if group == 1 else {"q", "p"})
    tail |= dict.fromkeys(aliases, tail["k"])
    whole = {name: at_the_end(tail[name], batch, 17477) for name in {"k", "v", "g", "beta"} - aliases}
    return tail, tail | whole | dict.fromkeys(aliases, whole["k"])


@pytest.mark.large
@each_form
@each_rule
def test_past_32_bit_offsets(rule, form):
    assert_last_rows_match(getattr(rule, form), *ending(rule.case, 16))


@pytest.mark.large
@pytest.mark.parametrize(("name", "group"), [*((name, 1) for name in RULES), ("gdn", 2)])
def test_gradients_past_32_bit_offsets(name, group):
    if torch.cuda.mem_get_info()[1] < 130 * 2**30:
        pytest.skip("needs 95 GiB on a card that other tests share")
    assert_last_rows_match(RULES[name].chunk, *ending(RULES[name].case, 16, group), do="v")


@pytest.mark.large
def test_conv_past_32_bit_offsets():
    tail = conv_case(1, 69, 8192, initial_state=None)
    del tail["residual"]
    assert_last_rows_match(gattn.causal_conv1d, tail, tail | {"x": at_the_end(tail["x"], 16, 17477)}, do="x")


@pytest.mark.large
def test_state_pools_past_32_bit_offsets():
    case, state_indices = kda_case(1, 1, 64, K=128, V=128), torch.tensor([2099], device=DEVICE)
    pool = at_the_end(case["initial_state"][None], 1, 2100)[0]
    o, _ = gattn.fused_recurrent_kda(**case | {"initial_state": pool}, ssm_state_indices=state_indices)
    for actual, expected in zip((o, pool[-1:]), oracle.kda(**case), strict=True):
        assert_close(actual, expected, 6e-3)
    del pool
    case = conv_case(1, 1, 8192, residual=None)
    x, cache = (at_the_end(case[name][None], 1, 66000)[0] for name in ("x", "initial_state"))
    y, _ = gattn.causal_conv1d_update(x, cache, None, case["weight"], case["bias"], "silu")
    for actual, expected in zip((y[-1:], cache[-1:]), oracle.conv(**case), strict=True):
        assert_close(actual, expected, 6e-3)


def assert_last_sequences_right(op, expected_op, case, backward, count):
    """Hold the last few sequences of a large batch to the oracle."""
    with poisoned_memory():
        found = results(lambda **inputs: (op(**inputs)[0], None), case, backward=False)["out"]
    assert found.isfinite().all()
    if "cu_seqlens" in case:
        first = int(case["cu_seqlens"][-count - 1])
        tail, rest = (lambda x: x[:, first:]), {"cu_seqlens": case["cu_seqlens"][-count - 1 :] - first}
    else:
        tail, rest = (lambda x: x[-count:]), {}
    small = with_tokens(case, tail) | rest | {"initial_state": case["initial_state"][-count:]}
    assert_close(tail(found), expected_op(**small)[0], 6e-3)
    if backward:
        for inputs in (case, small):
            inputs |= converted(inputs, lambda x: x.detach().requires_grad_())
        op(**case)[0].sum().backward()
        expected_op(**small)[0].sum().backward()
        for name in TOKEN_INPUTS & case.keys():
            assert_close(tail(case[name].grad), small[name].grad, 1e-2, name)


@pytest.mark.large
@each_op
def test_more_than_65535_programs_of_documents(op, expected_op, make, backward):
    lengths = [1 + n % 7 for n in range(2050)]
    case = make(lengths=lengths, **({"D": 17 * 1024, "W": 2} if op is gattn.causal_conv1d else {"heads": 32, "V": 16}))
    assert_last_sequences_right(op, expected_op, case, backward, 7)


@pytest.mark.large
@each_fused_gate_rule
def test_more_than_65535_programs_of_decoding(rule):
    assert_last_sequences_right(rule.recurrent, rule.oracle, rule.case(1024, 1, 64, K=32, V=32), False, 2)


@pytest.mark.large
def test_more_than_65535_programs_of_conv_updates():
    case = conv_case(1024, 1, 64 * 384, residual=None)
    expected, final_state = oracle.conv(**case)
    y, cache = gattn.causal_conv1d_update(case["x"], case["initial_state"], None, case["weight"], case["bias"], "silu")
    assert_close(y, expected, 6e-3)
    assert torch.equal(cache.double(), final_state)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_tensors_on_another_gpu_than_the_current(op, expected_op, make, backward):
    check_another_gpu(op, make(batch=1, length=70), backward)


@pytest.mark.kernels_only
@each_op
def test_every_launch_is_made_on_the_inputs_device(op, expected_op, make, backward, monkeypatch):
    """What can be checked of the test above with one device or none."""
    check_device_guards(op, make(lengths=[5, 3]), backward, monkeypatch)
