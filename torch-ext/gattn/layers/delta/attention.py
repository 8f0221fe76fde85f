"""The whole forward of a model's delta-rule attention, for KDA and the gated delta rule alike.

The stock forward joins q, k and v for one convolution, builds the gate in fp32, and copies the output. This one
convolves each of them without a copy, and leaves the gate and beta to the delta rule's kernels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.common.layer_step import HeadWeights, LayerSpec, layer_step
from ...ops.norm.api import ACTIVATIONS
from ...ops.utils.invariance import is_batch_invariant
from ...ops.utils.op import needs_gradients
from ..calls import refuse_op_keywords
from ..hooks import is_plain_linear, is_watched, runs_stock_forward
from ..packing.offsets import apart_from_left_padding
from ..parallel.sharding import SHARD
from . import conv
from .norm import RMSNormGated
from .rows import DeltaOp, chunked, step_offsets

# The kernel that `from_pretrained` maps to the gated norm by default. It computes the stock norm.
FUSED_NORMS = ("FusedRMSNormGated.forward",)


class Parts(NamedTuple):
    """All that is particular to one model's attention. Each also has `conv1d`, `activation` and `layer_idx`."""

    chunk_op: DeltaOp
    recurrent_op: DeltaOp
    spec: LayerSpec
    projections: tuple[Any, ...]  # the modules that make the spec's `fields`
    norm: Any
    output: Any
    norm_takes_rows: bool = False  # whether the stock forward calls the norm on [B · T · HV, V]
    forget_gate: Any = None  # the submodule that makes the log gate. Without one, the attention holds its parameters
    forget_up: Any = None  # the second projection of a gate of low rank, as is the next
    gate_up: Any = None


class Fields:
    """The input projections' results [B, T, width], by name. Each is made when first needed, and given out once."""

    def __init__(self, parts: Parts, x: Tensor) -> None:
        self.parts, self.x = parts, x
        self.made: dict[str, Tensor] = {}

    def take(self, name: str, up: Any = None) -> Tensor:
        spec = self.parts.spec
        for names, projection in zip(spec.fields, self.parts.projections, strict=True):
            if name in names and name not in self.made:
                self.made.update(zip(names, _split(projection(self.x), names, spec), strict=True))
        return self.made.pop(name) if up is None else up(self.made.pop(name))


def _split(y: Tensor, names: tuple[str, ...], spec: LayerSpec) -> Any:
    if len(names) == 1:
        return [y]
    widths = [spec.widths[name] for name in names]
    if spec.interleaved:
        return [each.flatten(2) for each in y.unflatten(2, (spec.key_heads, sum(widths))).split(widths, 3)]
    return y.split([spec.key_heads * width for width in widths], 2)


def attend(module: Any, parts: Parts, x: Tensor, cache: Any, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    refuse_op_keywords(kwargs)
    recording = cache is not None and cache.is_recording_past(module.layer_idx)
    if recording or "cache_params" in kwargs:
        # The stock forward keeps a state for each drafted token, and knows the cache's old name. It runs the hooks.
        given = {} if cache is None else {"cache": cache}
        return type(module).forward(module, x, attention_mask=mask, **given, **kwargs)

    x = x if mask is None else (x * mask[:, :, None]).to(x.dtype)
    if cache is not None and x.shape[1] == 1 and (o := _fused_step(module, parts, x, cache)) is not None:
        return parts.output(o)

    # These are not called, but their weights are read. Under a device_map, only their hooks load those weights.
    moved = [each for each in (module.conv1d, parts.forget_gate, parts.norm) if hasattr(each, "_hf_hook")]
    for submodule in moved:
        submodule._hf_hook.pre_forward(submodule)
    fields = Fields(parts, x)
    context = kwargs[SHARD].context if SHARD in kwargs else None
    o = _delta_rule(module, parts, fields, cache, step_offsets(x, kwargs), mask, context)
    o = _normed(parts, o, fields.take("gate", parts.gate_up).view(o.shape))
    for submodule in moved:
        submodule._hf_hook.post_forward(submodule, ())
    return parts.output(o.flatten(2))


def _fused_step(module: Any, parts: Parts, x: Tensor, cache: Any) -> Tensor | None:
    """A decode step that calls no submodule. None, with the cache untouched, where skipping a call could be noticed."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(x.device.type) or is_batch_invariant():
        return None
    layer, conv1d, norm, ups = module.layer_idx, module.conv1d, parts.norm, (parts.forget_up, parts.gate_up)
    window, state = cache.get_conv_state(layer, state_idx=0), cache.get_recurrent_state(layer, state_idx=0)
    if (
        window is None
        or state is None
        or not all(each is None or _can_skip_call(each, trusted=()) for each in (parts.forget_gate, norm))
        or not all(each is None or is_plain_linear(each) for each in (*parts.projections, *ups))
        or conv1d.bias is not None
        or module.activation not in ("silu", "swish")
        or norm.activation not in ACTIVATIONS
    ):
        return None
    forget_up, gate_up = (None if up is None else up.weight for up in ups)
    weights = HeadWeights(forget_up, gate_up, conv1d.weight, *_gate_parameters(module, parts), norm.weight)
    projections = tuple([each.weight for each in parts.projections])
    options = (parts.spec, norm.activation != "sigmoid", norm.variance_epsilon)
    if (o := layer_step(x, projections, weights, window, state, *options)) is not None:
        cache.increase_count(layer, 0)
        cache.update_recurrent_state(state, layer)
    return o


def _gate_parameters(module: Any, parts: Parts) -> tuple[Tensor, Tensor]:
    holder = module if parts.forget_gate is None else parts.forget_gate
    return holder.A_log, holder.dt_bias


def _delta_rule(
    module: Any, parts: Parts, fields: Fields, cache: Any, offsets: Tensor | None, mask: Tensor | None, cp_context: Any
) -> Tensor:
    spec, (rows, length, _) = parts.spec, fields.x.shape
    state = None if cache is None else cache.get_recurrent_state(module.layer_idx, state_idx=0)
    q, k, v = _convolved(module, [fields.take(name) for name in "qkv"], cache, offsets, cp_context)
    q, k = (each.view(rows, length, spec.key_heads, spec.key_size) for each in (q, k))
    v = v.view(rows, length, spec.value_heads, spec.value_size)

    options: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    options["allow_neg_eigval"] = spec.allow_neg_eigval
    if parts.forget_gate is None or _can_skip_call(parts.forget_gate):
        g, (A_log, dt_bias) = fields.take("forget", parts.forget_up), _gate_parameters(module, parts)
        options.update(use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias)
        if spec.gate_per_channel:
            g, options["lower_bound"] = g.view(rows, length, spec.value_heads, spec.key_size), spec.lower_bound
    else:
        g, A_log, dt_bias = parts.forget_gate(fields.x), None, None
    beta = fields.take("beta")
    if length == 1 and state is not None and not needs_gradients(q, k, v, g, beta, state, A_log, dt_bias):
        o, state = parts.recurrent_op(q, k, v, g, beta=beta, initial_state=state, inplace_final_state=True, **options)
    else:
        options |= {"output_final_state": cache is not None, "cp_context": cp_context}
        if is_batch_invariant() and mask is not None and offsets is None and state is None:
            offsets = apart_from_left_padding(mask)  # or its length would decide where the chunks begin
        o, state = chunked(parts.chunk_op, (q, k, v, g, beta), state, offsets, **options)
    if cache is not None:
        cache.update_recurrent_state(state, module.layer_idx)
    return o


def _convolved(module: Any, qkv: list[Tensor], cache: Any, offsets: Tensor | None, cp_context: Any) -> Any:
    """It empties the list, and so frees each projection in its turn."""
    conv1d, layer, activation = module.conv1d, module.layer_idx, module.activation
    (rows, length, _), channels, width = qkv[0].shape, [each.shape[2] for each in qkv], conv1d.weight.shape[2]
    if cache is not None:
        if offsets is not None or length < width or cache.get_conv_state(layer, state_idx=0) is not None:
            arguments = (conv1d, torch.cat(qkv, dim=2).mT, cache, layer, activation)
            return conv.causal_conv1d_forward.forward(module, *arguments, cu_seqlens=offsets).mT.split(channels, 2)
        # An empty cache counts the tokens that it is given, and reads only the last few.
        tokens = qkv[0].new_empty(rows, length, sum(channels))
        tokens[:, -width:] = torch.cat([each[:, -width:] for each in qkv], dim=2)
        cache.update_conv_state(tokens.mT, layer, state_idx=0, conv_kernel_size=width)
        del tokens
    weights = conv1d.weight.squeeze(1).split(channels)
    biases = [None] * 3 if conv1d.bias is None else conv1d.bias.split(channels)
    return [
        conv.convolve_tokens(qkv.pop(0), weight, bias, activation, offsets, cp_context)
        for weight, bias in zip(weights, biases, strict=True)
    ]


def _normed(parts: Parts, o: Tensor, gate: Tensor) -> Tensor:
    norm = parts.norm
    if _can_skip_call(norm) and norm.activation in ACTIVATIONS:
        return RMSNormGated.forward(norm, o, gate)
    return norm(o.flatten(0, 2), gate.flatten(0, 2)).view(o.shape) if parts.norm_takes_rows else norm(o, gate)


def _can_skip_call(submodule: nn.Module, trusted: tuple[str, ...] = ("accelerate.",)) -> bool:
    return runs_stock_forward(submodule, FUSED_NORMS) and not is_watched(submodule, trusted)
