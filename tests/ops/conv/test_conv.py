"""`causal_conv1d`, its gradients and `causal_conv1d_update` against the oracle."""

import pytest
import torch

from helpers import oracle
from helpers.cases import DTYPES, assert_close, assert_same_bits, check, conv_case, results
from helpers.delta_checks import check_update
from helpers.support import gattn

BARE = {"bias": None, "residual": None, "initial_state": None}


def check_conv(case):
    return check(gattn.causal_conv1d, oracle.conv, case)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(dtype):
    check_conv(conv_case(dtype=dtype))


@pytest.mark.parametrize("W", [1, 2, 3, 7, 16])
def test_widths(W):
    check_conv(conv_case(lengths=[2, 0, 19], W=W))


@pytest.mark.parametrize(
    "options",
    [BARE, BARE | {"activation": None, "output_final_state": False}, {"activation": "swish", "length": 2}],
    ids=["bare", "linear", "shorter than the window"],
)
def test_options(options):
    check_conv(conv_case(**options))


@pytest.mark.parametrize("layout", [{"batch": 1, "length": 140}, {"lengths": [3, 129, 1]}])
def test_token_and_channel_tiles_join_up(layout):
    check_conv(conv_case(D=1100, **layout))


def test_channels_grouped_into_heads():
    case = conv_case()
    by_head = {name: case[name].unflatten(2, (2, 24)) for name in ("x", "residual")}
    (y, state), (flat_y, flat_state) = gattn.causal_conv1d(**case | by_head), gattn.causal_conv1d(**case)
    assert torch.equal(y, flat_y.unflatten(2, (2, 24)))
    assert torch.equal(state, flat_state)


def test_fp32_filter_on_bf16_tokens():
    case = conv_case()
    check_conv(case | {"weight": case["weight"].float(), "bias": case["bias"].float()})


def test_nothing_crosses_a_packed_boundary():
    case = conv_case(lengths=[6, 9, 6])
    before = results(gattn.causal_conv1d, case)
    case["x"][:, :6] = case["x"][:, 15:] = torch.nan
    after = results(gattn.causal_conv1d, case)
    assert_same_bits(*({name: found[name][:, 6:15] for name in ("out", "dx")} for found in (after, before)))


UPDATE_SHAPES = [(3, 48), (3, 1, 48), (1, 3, 48), (3, 2, 48), (3, 6, 48), (3, 1, 2, 24)]


@pytest.mark.parametrize("shape", UPDATE_SHAPES, ids=str)
def test_update_shapes(shape):
    check_update(shape, 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("W", "kept"), [(4, 3), (3, 9), (1, 0), (16, 64)])
def test_update_cache_lengths(W, kept, dtype):
    check_update((1, 2, 48), 1, kept, dtype, W=W, bias=None, activation=None)


def test_update_continues_from_the_final_state():
    case = conv_case(D=300, residual=None)
    head, cache = gattn.causal_conv1d(**case | {"x": case["x"][:, :-2]})
    filter_ = {name: case[name] for name in ("weight", "bias", "activation")}
    steps = [gattn.causal_conv1d_update(x, cache, **filter_)[0] for x in case["x"][:, -2:].split(1, 1)]
    expected, final_state = oracle.conv(**case)
    assert_close(torch.cat([head, *steps], 1), expected, 6e-3)
    assert torch.equal(cache.double(), final_state)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [None, [300, 47, 677]])
def test_a_model_sized_layer_is_right_and_repeats(lengths):
    case = conv_case(1, 1024, 12288, lengths=lengths, **BARE)
    assert_same_bits(results(gattn.causal_conv1d, case), check_conv(case))
