"""The layers take the arguments and the state dicts of flash-linear-attention 0.6.0's. Some tests need it installed."""

import inspect

import pytest
import torch
from layer_cases import KINDS, new_inputs, new_layer

from helpers.cases import BOUNDS, assert_close
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.filterwarnings("ignore:.*(correction_factor|ShortConvolution is crucial)")

SIZES = {"hidden_size": 24, "head_dim": 16, "num_heads": 2, "num_v_heads": 6, "expand_v": 2.5}
SHARED = {
    "A_log": (6,),
    "q_proj.weight": (32, 24),
    "k_proj.weight": (32, 24),
    "v_proj.weight": (240, 24),
    "b_proj.weight": (6, 24),
    "o_norm.weight": (40,),
    "o_proj.weight": (24, 240),
}
CONV = {"q_conv1d.weight": (32, 1, 4), "k_conv1d.weight": (32, 1, 4), "v_conv1d.weight": (240, 1, 4)}
CONV_BIAS = {"q_conv1d.bias": (32,), "k_conv1d.bias": (32,), "v_conv1d.bias": (240,)}
KDA = SHARED | {"dt_bias": (96,), "f_proj.0.weight": (40, 24), "f_proj.1.weight": (96, 40)}
KDA |= {"g_proj.0.weight": (40, 24), "g_proj.1.weight": (240, 40), "g_proj.1.bias": (240,)}
SCALAR_GATE = SHARED | {"dt_bias": (6,), "a_proj.weight": (6, 24)}
OUTPUT_GATE = {"g_proj.weight": (240, 24)}
STATE_DICTS = [
    ("KimiDeltaAttention", {"conv_bias": True}, KDA | CONV | CONV_BIAS),
    ("KimiDeltaAttention", {"use_short_conv": False}, KDA),
    ("GatedDeltaNet", {}, SCALAR_GATE | CONV | OUTPUT_GATE),
    ("GatedDeltaNet", {"use_gate": False, "use_short_conv": False}, SCALAR_GATE),
    ("Comba", {}, SCALAR_GATE | CONV | OUTPUT_GATE | {"decay": (2,), "D": (2,)}),
    ("Comba", {"use_output_gate": False, "use_inner_decay": False}, SCALAR_GATE | CONV | {"D": (2,)}),
    ("Comba", {"use_output_correction": False}, SCALAR_GATE | CONV | OUTPUT_GATE | {"decay": (2,)}),
]


@pytest.fixture
def fla_layers(only_flas_own_kernels):
    return pytest.importorskip("fla.layers")


def shapes(layer):
    return {name: tuple(x.shape) for name, x in layer.state_dict().items()}


@pytest.mark.parametrize(("kind", "options", "expected"), STATE_DICTS)
def test_keys_and_shapes(kind, options, expected):
    assert shapes(getattr(gattn.nn, kind)(**SIZES, **options)) == expected


@pytest.mark.parametrize(("kind", "options", "expected"), STATE_DICTS)
def test_strict_load(fla_layers, kind, options, expected):
    theirs, ours = (getattr(package, kind)(**SIZES, **options) for package in (fla_layers, gattn.nn))
    assert shapes(theirs) == expected
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert all(torch.equal(ours.get_parameter(name), x) for name, x in theirs.named_parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_constructor_arguments(fla_layers, kind):
    def positional(package):
        parameters = inspect.signature(getattr(package, kind)).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    assert positional(gattn.nn) == positional(fla_layers)


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("KimiDeltaAttention", {"allow_neg_eigval": True, "num_v_heads": 4}),
        ("KimiDeltaAttention", {"lower_bound": -5.0, "safe_gate": True}),
        ("GatedDeltaNet", {"conv_bias": True, "num_v_heads": 4, "expand_v": 8}),
        ("Comba", {}),
    ],
    ids=str,
)
def test_outputs(fla_layers, kind, options):
    """Only the forward, since fla refuses some backwards on Hopper. For up to 64 tokens it runs its recurrent kernels,
    which need the least autotuning, and gattn its chunked ones."""
    options = {"hidden_size": 64, "head_dim": 64, "num_heads": 2, "num_v_heads": 2, "expand_v": 1} | options
    theirs = getattr(fla_layers, kind)(**options).to(DEVICE).eval()
    theirs.load_state_dict(new_layer(kind, **options).state_dict(), strict=True)
    ours = getattr(gattn.nn, kind)(**options, device=DEVICE)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    x, _ = new_inputs(ours, 2, 60)
    assert_close(ours(x)[0], theirs(x)[0], BOUNDS[torch.float32][0])
