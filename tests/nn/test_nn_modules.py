"""The `gattn.nn` layers as `nn.Module`s: among PyTorch's tools, and given bad arguments."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from layer_cases import HIDDEN, KINDS, SMALL, exact_results, layer_results, new_inputs, new_layer, results

from helpers.cases import BOUNDS, assert_all_close, assert_close, assert_same_bits, boundaries
from helpers.promises import BACKEND
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("no_interpreter")
each_kind = pytest.mark.parametrize("kind", KINDS)
BOUND = BOUNDS[torch.float32][0]
# On its way a token meets five steps that each round to 16 bits, and each may be off by an op's bound: the projections,
# the convolution, the delta rule, the norm and `o_proj`. Independent errors add in quadrature.
ROUNDED_STEPS = 5


@each_kind
def test_built_on_the_meta_device(kind):
    layer = getattr(gattn.nn, kind)(**SMALL, conv_bias=True, device="meta", dtype=torch.bfloat16)
    assert {(x.device.type, x.dtype) for x in layer.parameters()} == {("meta", torch.bfloat16)}
    layer.to_empty(device=DEVICE)
    for x in layer.parameters():
        x.data.fill_(torch.nan)
    layer.reset_parameters()
    assert [name for name, x in layer.named_parameters() if not x.isfinite().all()] == []
    y, _ = layer(new_inputs(layer, 1, 5)[0].bfloat16())
    assert y.dtype == torch.bfloat16 and y.isfinite().all() and y.any()


@pytest.mark.parametrize(
    ("kind", "options", "rates", "constants"),
    [
        ("KimiDeltaAttention", {}, (1, 16), {}),
        ("KimiDeltaAttention", {"safe_gate": True, "lower_bound": -5}, (1, 1), {}),
        ("GatedDeltaNet", {}, (0, 16), {}),
        ("Comba", {"correction_factor": 0.25}, (0, 16), {"decay": 1, "D": 0.25}),
    ],
)
def test_first_values(kind, options, rates, constants):
    torch.manual_seed(0)
    layer = getattr(gattn.nn, kind)(**SMALL | {"num_v_heads": 512}, **options)
    assert [x.item() for x in layer.A_log.exp().aminmax()] == pytest.approx(rates, abs=0.3)
    assert [x.item() for x in F.softplus(layer.dt_bias).aminmax()] == pytest.approx([0.001, 0.1], rel=0.1)
    assert [x.item() for x in layer.v_conv1d.weight.aminmax()] == pytest.approx([-0.5, 0.5], rel=0.01)
    for name, value in {"o_norm.weight": 1, **constants}.items():
        assert (layer.get_parameter(name) == value).all(), name
    exempt = {name for name, x in layer.named_parameters() if hasattr(x, "_no_weight_decay")}
    assert exempt == {"A_log", "dt_bias"} | ({"D"} & constants.keys())


@pytest.mark.parametrize("how", ["autocast", "weights"])
@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), ("GatedDeltaNet", {"use_gate": False})], ids=str
)
def test_bf16(kind, options, how):
    layer = new_layer(kind, **options, num_heads=4, num_v_heads=8)
    x, state = new_inputs(layer, 2, 40)
    if how == "weights":
        layer, x, state = layer.bfloat16(), x.bfloat16(), state._replace(conv=state.conv.bfloat16())
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=how == "autocast")
    found = results(autocast(layer), dict(layer.named_parameters()), x, state)
    with torch.no_grad(), autocast:
        y, after = layer(x[:, :-1], state)
        found["decoded"] = torch.cat([y, layer(x[:, -1:], after)[0]], 1)
    assert (found["y"].dtype, found["recurrent"].dtype) == (torch.bfloat16, torch.float32)
    expected = exact_results(layer, options, x, state)
    assert_close(found.pop("decoded"), expected["y"], ROUNDED_STEPS**0.5 * BOUNDS[torch.bfloat16][0])
    for name, each in found.items():
        assert_close(each, expected[name], ROUNDED_STEPS**0.5 * BOUNDS[torch.bfloat16][name.startswith("d")], name)


@each_kind
def test_compiled_whole(kind):
    torch.compiler.reset()
    layer = new_layer(kind, expand_v=17 if kind == "GatedDeltaNet" else 1.5)
    compiled, parameters = torch.compile(layer, fullgraph=True, backend=BACKEND), dict(layer.named_parameters())
    (x, state), cu_seqlens = new_inputs(layer, 1, 20, 2), boundaries([7, 13])
    found = results(lambda *inputs: compiled(*inputs, cu_seqlens=cu_seqlens), parameters, x, state)
    assert_all_close(found, layer_results(layer, x, state, cu_seqlens=cu_seqlens), torch.float32)

    token, window = x[0, :2, None], state.conv.clone()
    with torch.no_grad():
        (y, after), (expected, expected_after) = compiled(token, state), layer(token, state)
    assert torch.equal(state.conv, window)
    for pair in zip((y, *after), (expected, *expected_after), strict=True):
        assert_close(*pair, BOUND)


@pytest.mark.gpu
@torch.no_grad()
@each_kind
def test_a_decode_step_in_a_cuda_graph(kind):
    layer = new_layer(kind)
    x, state = new_inputs(layer, 2, 3)
    token, static = x[:, :1].clone(), gattn.nn.DeltaState(*(each.clone() for each in state))
    layer(token, static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, after = layer(token, static)
        for old, new in zip(static, after, strict=True):
            old.copy_(new)
    for t in range(3):
        token.copy_(x[:, t : t + 1])
        graph.replay()
        expected, state = layer(token, state)
        assert_close(y, expected, BOUND)


@torch.no_grad()
@each_kind
def test_only_short_calls_without_gradients_take_the_decode_kernels(kind, monkeypatch):
    layer = new_layer(kind)
    monkeypatch.setattr(layer, "_delta_rule", rule := mock.Mock(wraps=layer._delta_rule))

    def decodes(length, lengths=None):
        layer(new_inputs(layer, 1, length)[0], cu_seqlens=lengths and boundaries(lengths))
        return rule.call_args.args[4]

    assert [decodes(16), decodes(17), decodes(20, [1] * 20), decodes(20, [10, 10])] == [True, False, True, False]
    with torch.enable_grad():
        assert not decodes(1)


@each_kind
def test_lora(kind):
    peft = pytest.importorskip("peft")
    layer = new_layer(kind)
    x, state = new_inputs(layer, 2, 5)
    plain, _ = layer(x, state)
    targets = [name for name, module in layer.named_modules() if isinstance(module, torch.nn.Linear)]
    model = peft.get_peft_model(layer, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    y, _ = model(x, state)
    y.square().sum().backward()
    trained = [x for x in model.parameters() if x.requires_grad]
    assert len(trained) == 2 * len(targets) and all(x.grad.any() for x in trained)
    with torch.no_grad():
        decoded, _ = model(x, state)
        merged, _ = model.merge_and_unload()(x, state)
    assert_close(decoded, y, BOUND)
    assert_close(merged, y, BOUND)
    assert (y - plain).norm() > 0.1 * plain.norm()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
@each_kind
def test_duplicates(kind, duplicate):
    layer = new_layer(kind)
    x, state = new_inputs(layer, 1, 5)
    twin, twin_state = duplicate((layer, state))
    assert type(twin_state) is gattn.nn.DeltaState and twin.A_log is not layer.A_log
    assert_same_bits(layer_results(twin, x, twin_state), layer_results(layer, x, state))


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        *((kind, {"heads": 2}, TypeError, "unexpected keyword argument 'heads'") for kind in KINDS),
        ("GatedDeltaNet", {"hidden_size": 0}, ValueError, "hidden_size must be at least 1, got 0"),
        ("GatedDeltaNet", {"num_heads": 2.0}, TypeError, "num_heads must be an int, got float"),
        ("GatedDeltaNet", {"num_heads": 4}, ValueError, "num_v_heads must be a multiple of num_heads = 4, got 2"),
        ("GatedDeltaNet", {"head_dim": 512}, ValueError, "head_dim must be from 16 to 256, got 512"),
        ("GatedDeltaNet", {"expand_v": 1.3}, ValueError, "expand_v must be a whole number from 16 up, got 20.8"),
        ("GatedDeltaNet", {"expand_v": 0.5}, ValueError, "expand_v must be a whole number from 16 up, got 8"),
        ("GatedDeltaNet", {"expand_v": 257 / 16}, ValueError, "must have a divisor from 16 to 256, got 257"),
        ("GatedDeltaNet", {"conv_size": 17}, ValueError, "conv_size must be from 1 to 16, got 17"),
        ("GatedDeltaNet", {"norm_eps": -1}, ValueError, "norm_eps must be finite and at least 0"),
        ("GatedDeltaNet", {"mode": "parallel"}, ValueError, "mode must be 'chunk' or 'fused_recurrent'"),
        ("GatedDeltaNet", {"output_gate_activation": "relu"}, ValueError, "output_gate_activation must be .* 'relu'"),
        ("KimiDeltaAttention", {"lower_bound": 1}, ValueError, "lower_bound must be at most 0, got 1"),
        ("KimiDeltaAttention", {"safe_gate": True}, ValueError, "safe_gate=True needs a lower_bound"),
        ("Comba", {"correction_factor": None}, TypeError, "correction_factor must be a number"),
    ],
)
def test_bad_options(kind, options, error, message):
    with pytest.raises(error, match=message):
        getattr(gattn.nn, kind)(**SMALL | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer, x, state: layer(x[0]), ValueError, r"x must have shape \[B, T, hidden_size\], got"),
        (lambda layer, x, state: layer(x[..., 1:]), ValueError, rf"x must have shape .* = \[2, 2, {HIDDEN}\]"),
        (lambda layer, x, state: layer(x.long()), TypeError, "x must have dtype"),
        (lambda layer, x, state: layer(x, x[..., 0]), TypeError, "state must be a gattn.nn.DeltaState or None"),
        (lambda layer, x, state: layer(x[:1], state), ValueError, r"state.recurrent must have shape \[N, HV, V, K\]"),
        (
            lambda layer, x, state: layer(x, state._replace(conv=state.conv[..., 1:])),
            ValueError,
            "state.conv must have shape",
        ),
        (lambda layer, x, state: layer(x, cu_seqlens=boundaries([2, 2])), ValueError, "x must have a batch size of 1"),
        (lambda layer, x, state: layer(x, cp_context=True), TypeError, "cp_context must come from"),
        (lambda layer, x, state: layer(x, attention_mask=x[..., 0]), TypeError, "keyword argument 'attention_mask'"),
    ],
)
def test_bad_calls(call, error, message):
    layer = new_layer("GatedDeltaNet")
    layer.q_proj.register_forward_pre_hook(lambda *_: pytest.fail("the layer began to run"))
    with torch.no_grad(), pytest.raises(error, match=message):
        call(layer, *new_inputs(layer, 2, 2))
