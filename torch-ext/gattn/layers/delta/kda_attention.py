"""Layers for the whole KDA attention of a model. They read its submodules by their names in transformers.

The stock forward joins q, k and v for one convolution, builds the gate in fp32, and copies the output. These convolve
each projection without a copy, and leave the gate and beta to KDA's kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.kda.layer_step import LayerWeights, layer_step
from ...ops.norm.api import ACTIVATIONS
from ...ops.utils.op import needs_gradients
from ..calls import refuse_op_keywords
from ..hooks import is_plain_linear, is_watched, runs_stock_forward
from ..packing.offsets import document_offsets
from . import conv, kda
from .norm import RMSNormGated

Projections = tuple[Any, ...]  # modules, applied in turn


class Gates(NamedTuple):
    """How a model makes its gates."""

    projections: Callable[[Any], tuple[Projections, Projections]]  # from the attention: of the forget and output gates
    lower_bound: Callable[[Any], float | None]  # from `forget_gate`


def _low_rank(attention: Any) -> tuple[Projections, Projections]:
    forget = attention.forget_gate
    return (forget.f_a_proj, forget.f_b_proj), (attention.g_a_proj, attention.g_b_proj)


def _full_rank(attention: Any) -> tuple[Projections, Projections]:
    return (attention.forget_gate.f_proj,), (attention.g_proj,)


KIMI_GATES = Gates(_low_rank, lambda gate: None)
GLM_GATES = Gates(_low_rank, lambda gate: gate.safe_gate_lower_bound)
BAILING_GATES = Gates(_full_rank, lambda gate: gate.lower_bound if gate.safe_gate else None)


class KimiLinearDeltaAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        return _forward(self, KIMI_GATES, hidden_states, cache, attention_mask, kwargs)


class Glm5NextTextLinearAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        return _forward(self, GLM_GATES, hidden_states, cache, attention_mask, kwargs)


class BailingHybridDeltaAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        return _forward(self, BAILING_GATES, hidden_states, cache, attention_mask, kwargs)


def _forward(module: Any, gates: Gates, x: Tensor, cache: Any, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    refuse_op_keywords(kwargs)
    recording = cache is not None and cache.is_recording_past(module.layer_idx)
    if recording or "cache_params" in kwargs:
        # The stock forward keeps a state for each drafted token, and knows the cache's old name. It runs the hooks.
        given = {} if cache is None else {"cache": cache}
        return type(module).forward(module, x, attention_mask=mask, **given, **kwargs)

    x = x if mask is None else (x * mask[:, :, None]).to(x.dtype)
    if cache is not None and x.shape[1] == 1 and (o := _fused_step(module, gates, x, cache)) is not None:
        return module.o_proj(o)

    # These are not called, but their weights are read. Under a device_map, only their hooks load those weights.
    moved = [
        submodule for submodule in (module.conv1d, module.forget_gate, module.o_norm) if hasattr(submodule, "_hf_hook")
    ]
    for submodule in moved:
        submodule._hf_hook.pre_forward(submodule)
    o, norm = _attend(module, gates, x, cache, kwargs), module.o_norm
    gate = _projected(gates.projections(module)[1], x).view(o.shape)
    fused = _can_skip_call(norm) and norm.activation in ACTIVATIONS
    o = RMSNormGated.forward(norm, o, gate) if fused else norm(o, gate)
    for submodule in moved:
        submodule._hf_hook.post_forward(submodule, ())
    return module.o_proj(o.flatten(2))


def _fused_step(module: Any, gates: Gates, x: Tensor, cache: Any) -> Tensor | None:
    """A decode step that calls no submodule. None, with the cache untouched, where skipping a call could be noticed."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(x.device.type):
        return None
    layer, conv1d, forget_gate, norm = module.layer_idx, module.conv1d, module.forget_gate, module.o_norm
    window, state = cache.get_conv_state(layer, state_idx=0), cache.get_recurrent_state(layer, state_idx=0)
    if window is None or state is None or not all(_can_skip_call(each, trusted=()) for each in (forget_gate, norm)):
        return None
    forget, gate = gates.projections(module)
    linears = (module.q_proj, module.k_proj, module.v_proj, forget[0], gate[0], module.b_proj, *forget[1:], *gate[1:])
    plain = all(map(is_plain_linear, linears)) and conv1d.bias is None
    if not plain or module.activation not in ("silu", "swish") or norm.activation not in ACTIVATIONS:
        return None
    weights = LayerWeights(
        query=module.q_proj.weight,
        key=module.k_proj.weight,
        value=module.v_proj.weight,
        forget=forget[0].weight,
        gate=gate[0].weight,
        beta=module.b_proj.weight,
        forget_up=forget[1].weight if len(forget) > 1 else None,
        gate_up=gate[1].weight if len(gate) > 1 else None,
        taps=conv1d.weight,
        A_log=forget_gate.A_log,
        dt_bias=forget_gate.dt_bias,
        norm=norm.weight,
    )
    options = (gates.lower_bound(forget_gate), norm.activation != "sigmoid", norm.variance_epsilon)
    if (o := layer_step(x, weights, window, state, *options)) is not None:
        cache.increase_count(layer, 0)
        cache.update_recurrent_state(state, layer)
    return o


def _projected(projections: Projections, x: Tensor) -> Tensor:
    for projection in projections:
        x = projection(x)
    return x


def _attend(module: Any, gates: Gates, x: Tensor, cache: Any, kwargs: dict[str, Any]) -> Tensor:
    rows, length, _ = x.shape
    shape = (rows, length, module.num_heads, module.head_dim)
    # A row of one token has no boundary, and `generate` repeats the prompt's offsets on every step.
    offsets = None if length == 1 else document_offsets(kwargs, x.device)
    state = None if cache is None else cache.get_recurrent_state(module.layer_idx, state_idx=0)
    q, k, v = _convolved(module, x, cache, offsets, shape)

    options: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    if _can_skip_call(forget_gate := module.forget_gate):
        g = _projected(gates.projections(module)[0], x).view(shape)
        A_log, dt_bias, lower_bound = forget_gate.A_log, forget_gate.dt_bias, gates.lower_bound(forget_gate)
        options.update(use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    else:
        g, A_log, dt_bias = forget_gate(x), None, None
    beta = module.b_proj(x)
    if length == 1 and state is not None and not needs_gradients(q, k, v, g, beta, state, A_log, dt_bias):
        o, state = kda.fused_recurrent_kda(q, k, v, g, beta, initial_state=state, inplace_final_state=True, **options)
    else:
        o, state = kda.chunked((q, k, v, g, beta), state, offsets, output_final_state=cache is not None, **options)
    if cache is not None:
        cache.update_recurrent_state(state, module.layer_idx)
    return o


def _convolved(module: Any, x: Tensor, cache: Any, offsets: Tensor | None, shape: tuple[int, ...]) -> Any:
    """q, k and v."""
    conv1d, layer, activation = module.conv1d, module.layer_idx, module.activation
    qkv, width = [module.q_proj(x), module.k_proj(x), module.v_proj(x)], conv1d.weight.shape[2]
    if cache is not None:
        if offsets is not None or shape[1] < width or cache.get_conv_state(layer, state_idx=0) is not None:
            arguments = (conv1d, torch.cat(qkv, dim=2).mT, cache, layer, activation)
            joined = conv.causal_conv1d_forward.forward(module, *arguments, cu_seqlens=offsets)
            return joined.mT.view(*shape[:2], 3, *shape[2:]).unbind(2)
        # An empty cache counts the tokens that it is given, and reads only the last few.
        tokens = qkv[0].new_empty(*shape[:2], len(conv1d.weight))
        tokens[:, -width:] = torch.cat([each[:, -width:] for each in qkv], dim=2)
        cache.update_conv_state(tokens.mT, layer, state_idx=0, conv_kernel_size=width)
        del tokens
    weights, biases = conv1d.weight.squeeze(1).chunk(3), [None] * 3 if conv1d.bias is None else conv1d.bias.chunk(3)
    return [
        conv.convolve_tokens(qkv.pop(0), weight, bias, activation, offsets).view(shape)  # frees each in its turn
        for weight, bias in zip(weights, biases, strict=True)
    ]


def _can_skip_call(submodule: nn.Module, trusted: tuple[str, ...] = ("accelerate.",)) -> bool:
    return runs_stock_forward(submodule) and not is_watched(submodule, trusted)
