"""The gated delta rule's two forms against the oracle. ops/delta has the tests that it shares with the other rules."""

import math

import pytest
import torch

from helpers.cases import (
    assert_all_close,
    assert_close,
    assert_same_bits,
    gdn_case,
    results,
    reversed_dimensions,
    with_tokens,
)
from helpers.delta_calls import GDN_FUSED, GDN_OPTIONS, POOL_CALLS, small_fused_gdn_case
from helpers.delta_checks import check_pool_call
from helpers.delta_rules import GDN, KDA, each_form
from helpers.support import DEVICE, gattn


@pytest.mark.kernels_ci
@pytest.mark.parametrize("op", [GDN.chunk, GDN.recurrent, GDN.oracle], ids=["chunk", "recurrent", "oracle"])
def test_the_state_is_read_after_it_decays(op):
    """One token, by hand: S = 4 decays to 1, so r = (3 − 1) / 2 and the new S is 1 + r. Comba would give 1 / 2."""
    unit = torch.eye(16, device=DEVICE)[0].view(1, 1, 1, 16)
    gate, beta = (torch.full((1, 1, 1), x, device=DEVICE) for x in (math.log(1 / 4), 0.5))
    o, _ = op(q=unit, k=unit, v=3 * unit, g=gate, beta=beta, scale=1, initial_state=4 * unit * unit.mT)
    assert_close(o, 2 * unit, 1e-3)


def test_it_is_kda_with_one_gate_for_all_channels():
    case = gdn_case(length=70, heads=1, group=2, V=32)
    expected = results(lambda g, **others: KDA.oracle(g=g[..., None].expand(-1, -1, -1, 64), **others), case)
    assert_all_close(results(GDN.chunk, case), expected, torch.bfloat16)


def test_the_two_forms_take_their_arguments_in_fla_s_orders():
    case = small_fused_gdn_case(lengths=[3, 2], state_v_first=True, allow_neg_eigval=True, scale=0.5)
    q, k, v, g, beta, state, A_log, dt_bias, cu_seqlens = (
        case[name] for name in ("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias", "cu_seqlens")
    )
    gate = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias}
    chunked = gattn.chunk_gated_delta_rule(
        q, k, v, g, beta, 0.5, state, True, True, True, True, True, cu_seqlens, **gate
    )
    decoded = gattn.fused_recurrent_gated_delta_rule(
        q, k, v, g, None, None, beta, 0.5, state, True, True, True, A_log, dt_bias, True, True, True, cu_seqlens
    )
    for found, expected in zip((*chunked, *decoded), 2 * GDN.oracle(**case), strict=True):
        assert_close(found, expected, 6e-3)


@pytest.mark.parametrize("options", GDN_OPTIONS.values(), ids=GDN_OPTIONS)
@each_form
def test_options(form, options):
    size, length = (128, 200) if DEVICE == "cuda" else (64, 20)
    options = options | {"lengths": [3, 0, 6]} if DEVICE == "cpu" and "lengths" in options else options
    GDN.check(gdn_case(**{"length": length, "heads": 1, "K": size, "V": size // 2, **options}), form)


@pytest.mark.parametrize(
    ("K", "V", "dtype"), [(20, 37, torch.float16), (96, 192, torch.bfloat16), (256, 256, torch.float32)]
)
def test_decoding_head_sizes(K, V, dtype):
    GDN.check(small_fused_gdn_case(1, 3, K=K, V=V, dtype=dtype), "recurrent")


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("left_out", [["g"], ["beta"], ["g", "beta"]], ids=" and ".join)
def test_decoding_has_a_default_g_and_beta(left_out):
    case = gdn_case(2, 3, heads=1, group=2, V=32)
    GDN.check({name: x for name, x in case.items() if name not in left_out}, "recurrent")


@each_form
def test_hints_and_old_names_change_nothing(form):
    case, op = gdn_case(lengths=[70 if form == "chunk" else 3], heads=1, state_v_first=True), getattr(GDN, form)
    expected = results(op, case, backward=False)
    hints = {"state_v_first": False, "transpose_state_layout": True, "cu_seqlens_cpu": case["cu_seqlens"].cpu()}
    hints |= {"chunk_indices": torch.tensor([[0, 0], [0, 1]], device=DEVICE)} if form == "chunk" else {}
    for chunk_size in (16, 32, 64):
        assert_same_bits(results(op, case | hints | {"chunk_size": chunk_size}, backward=False), expected)


@pytest.mark.usefixtures("each_path")
def test_the_gates_parameters_may_have_any_shape_type_and_strides():
    """As in a model, the raw gate and beta are the two halves of one projection."""
    case = gdn_case(2, 20, **GDN_FUSED)
    beta, g = torch.cat([case["beta"], case["g"]], 2).chunk(2, 2)
    A_log, dt_bias = case["A_log"].bfloat16().view(1, 1, -1, 1), reversed_dimensions(case["dt_bias"].view(2, -1))
    case |= {"g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}
    GDN.check(case)
    GDN.check(case | {"dt_bias": dt_bias.flatten().repeat_interleave(2)[::2]}, "recurrent")


@pytest.mark.parametrize(("dtype", "K"), [(torch.bfloat16, 16), (torch.bfloat16, 64)])
def test_small_heads_with_negative_eigenvalues(dtype, K):
    """Keys overlap and nothing damps a rounding error: the hardest of the random inputs."""
    GDN.check(gdn_case(length=256, heads=1, K=K, V=K, dtype=dtype, **GDN_OPTIONS["negative eigenvalues"]))


def test_saturated_beta_logits():
    case = gdn_case(heads=1, **GDN_OPTIONS["negative eigenvalues"])
    case["beta"][:, 3::7], case["beta"][:, 5::7], case["beta"][:, 6::7] = torch.inf, -torch.inf, -8
    assert not GDN.check(case)["dbeta"][case["beta"].isinf()].any()


def test_decoding_continues_from_the_chunked_forms_state():
    case = small_fused_gdn_case(2, 70)
    first, state = GDN.chunk(**with_tokens(case, lambda x: x[:, :67]))
    second, state = GDN.recurrent(**with_tokens(case, lambda x: x[:, 67:]) | {"initial_state": state})
    for found, expected in zip((torch.cat([first, second], 1), state), GDN.oracle(**case), strict=True):
        assert_close(found, expected, 6e-3)


def test_packing_gives_each_document_the_bits_it_has_alone():
    case = small_fused_gdn_case(lengths=[5, 70, 30])
    o, states = GDN.chunk(**case)
    alone = with_tokens(case, lambda x: x[:, 5:75]) | {"initial_state": case["initial_state"][1:2], "cu_seqlens": None}
    expected = GDN.chunk(**alone)
    assert torch.equal(o[:, 5:75], expected[0])
    assert torch.equal(states[1:2], expected[1])


@pytest.mark.usefixtures("each_path")
def test_a_pool_of_bf16_states_with_values_first_and_every_fused_option():
    options = GDN_FUSED | {"A_log": torch.linspace(-1, 1, 4, device=DEVICE), "allow_neg_eigval": True}
    check_pool_call(GDN, *POOL_CALLS["speculative"], values_first=True, dtype=torch.bfloat16, **options)
