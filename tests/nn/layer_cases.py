"""Small `gattn.nn` layers, their inputs, and what they compute in fp64, sharing no code with the package."""

import torch
import torch.nn.functional as F

from helpers.cases import exact_in_every_type, sampler
from helpers.support import DEVICE, gattn

HIDDEN = 24
KINDS = ["KimiDeltaAttention", "GatedDeltaNet", "Comba"]
SMALL = {"hidden_size": HIDDEN, "head_dim": 16, "num_heads": 1, "num_v_heads": 2, "expand_v": 1.5}
# Each has a number or two for each head. Such a gradient is one sum of both signs, which can be near 0 by chance and
# then has no relative accuracy. So they are compared as one vector.
PER_HEAD = ("A_log", "dt_bias", "decay", "D")


def new_layer(kind, seed=0, **options):
    """No parameter is left at a value, such as 1, that would hide it. The gates remember for tens of tokens."""
    torch.manual_seed(seed)
    layer = getattr(gattn.nn, kind)(**SMALL | options)
    with torch.no_grad():
        for name, x in layer.named_parameters():
            if name in ("A_log", "decay", "D", "o_norm.weight"):
                x.uniform_(0.2, 1.2)
            elif name == "dt_bias":
                x.uniform_(-4, -1)
            elif "conv1d.weight" in name:
                x.normal_()
    return layer.to(DEVICE)


def new_inputs(layer, batch, length, count=None, seed=1):
    """x, and a state for `count` sequences."""
    randn, count = sampler(seed), batch if count is None else count
    recurrent = randn(count, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim)
    conv = randn(count, 2 * layer.key_dim + layer.value_dim, layer.conv_size)
    return randn(batch, length, layer.hidden_size), gattn.nn.DeltaState(recurrent, conv)


def upstream_gradients(x, state):
    randn = sampler(99)
    return [exact_in_every_type(randn(*each.shape)) for each in (x, *state)]


def results(call, parameters, x, state, upstream=None):
    """The outputs of `call(x, state)`, and the gradient of each input and parameter as "d<name>"."""
    x, *state = (each.detach().requires_grad_() for each in (x, *state))
    y, after = call(x, gattn.nn.DeltaState(*state))
    outputs = {"y": y, "recurrent": after[0], "conv": after[1]}
    pairs = zip(outputs.values(), upstream or upstream_gradients(x, state), strict=True)
    leaves = {"x": x, "recurrent": state[0], "conv": state[1], **parameters}
    loss = sum((each * weights.to(each)).sum() for each, weights in pairs)
    gradients = dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True), strict=True))
    gradients["per_head"] = torch.cat([gradients.pop(name) for name in PER_HEAD if name in gradients])
    return {name: each.detach() for name, each in outputs.items()} | {f"d{name}": dx for name, dx in gradients.items()}


def layer_results(layer, x, state, upstream=None, **options):
    return results(lambda *inputs: layer(*inputs, **options), dict(layer.named_parameters()), x, state, upstream)


def exact_results(layer, options, x, state):
    """`options` are those that the layer was built with."""
    weights = {name: each.double().requires_grad_() for name, each in layer.state_dict().items()}

    def call(x, state):
        rows = [exact_layer(type(layer).__name__, weights, options, *row) for row in zip(x, *state, strict=True)]
        y, *after = map(torch.stack, zip(*rows, strict=True))
        return y, after

    return results(call, weights, x.double(), [each.double() for each in state])


def exact_layer(kind, weights, options, x, state, window):
    """One sequence, token by token: x [T, hidden], state [HV, V, K], window [channels, W]."""
    value_heads, V, K = state.shape

    def linear(name, x):
        if f"{name}.0.weight" in weights:
            return linear(f"{name}.1", linear(f"{name}.0", x))
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def joined(suffix):
        return torch.cat([weights[f"{name}_conv1d.{suffix}"] for name in "qkv"])

    def unit(x):
        x = x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt()
        return x.repeat_interleave(value_heads // len(x), 0)[:, :, None]  # [HV, K, 1]

    outputs = []
    for token in x:
        qkv = torch.cat([linear(f"{name}_proj", token) for name in "qkv"])
        if options.get("use_short_conv", True):
            window = torch.cat([window[:, 1:], qkv[:, None]], 1)
            qkv = (window * joined("weight")[:, 0]).sum(1) + (joined("bias") if options.get("conv_bias") else 0)
        qkv = qkv * qkv.sigmoid()
        (q, k), v = qkv[: -value_heads * V].view(2, -1, K), qkv[-value_heads * V :].view(value_heads, V, 1)

        raw = linear("f_proj" if kind == "KimiDeltaAttention" else "a_proj", token) + weights["dt_bias"]
        raw, rate = raw.view(value_heads, 1, -1), weights["A_log"].exp()[:, None, None]
        bound = options.get("lower_bound")
        kept = (-rate * F.softplus(raw) if bound is None else bound * (rate * raw).sigmoid()).exp()
        beta = linear("b_proj", token).sigmoid()[:, None, None] * (2 if options.get("allow_neg_eigval") else 1)
        if kind == "Comba":
            p = k * weights["decay"].sigmoid()[:, None] if options.get("use_inner_decay", True) else k
            q = q - weights["D"][:, None] * p if options.get("use_output_correction", True) else q
            predicted = state @ unit(p)
        else:
            predicted = (kept * state) @ unit(k)
        state = kept * state + beta * (v - predicted) @ unit(k).mT

        o = (state @ unit(q))[:, :, 0] / K**0.5
        o = o / (o.square().mean(1, keepdim=True) + options.get("norm_eps", 1e-5)).sqrt() * weights["o_norm.weight"]
        o = o.flatten()
        if options.get("use_gate", True) and options.get("use_output_gate", True):
            gate = linear("g_proj", token)
            is_swish = kind == "GatedDeltaNet" and options.get("output_gate_activation") != "sigmoid"
            o = o * gate.sigmoid() * (gate if is_swish else 1)
        outputs.append(linear("o_proj", o))
    return torch.stack(outputs), state, window
