"""Layers for transformers' `causal_conv1d_*` hooks. Inputs and outputs are [B, D, T], and weights [D, W]."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops import conv as ops
from ...ops.conv.arguments import FUSED_ACTIVATIONS, MAX_WIDTH
from ...ops.utils.op import needs_gradients
from ...ops.utils.private import assert_on_device
from ..calls import refuse_op_keywords
from ..packing.offsets import RECORDED_PAST, ROW_LENGTH, document_offsets, join_rows, last_documents, with_row_prefix

AMBIGUOUS_TAIL = (
    "gattn: the tokens past cu_seqlens could be padding or a cache's. For padding, pass a transposed view "
    "of [B, T, D]; with a cache, map causal_conv1d_forward too"
)


class causal_conv1d_fn(nn.Module):
    """The convolution over many tokens, never reading across a packed boundary.

    If the input has more tokens than the offsets cover, the extra ones are normally padding at the end. The exception
    is an input that comes from transformers' cache. The cache prepends its W tokens to the new ones, or left-pads fewer
    than W new ones to W, while the offsets still count only the new tokens. The layer recognises such an input by two
    signs together, and then shifts the offsets:

    - It is contiguous in time, which the model's own tensor, a transposed view, is not.
    - A row has exactly W tokens more than the offsets cover, or exactly W in all.

    That is sure for `cu_seq_lens_q`, which in transformers covers every token. Under `cu_seqlens`, the same signs could
    be padding, so they are an error. With dilation, the cache keeps (W − 1) · dilation tokens in place of W.

    A kernelized text model gives the row's length instead, so that no sign is needed.
    """

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        refuse_op_keywords(kwargs)
        offsets = document_offsets(kwargs, hidden_states.device)
        if offsets is not None and ROW_LENGTH in kwargs:
            offsets = with_row_prefix(offsets, kwargs[ROW_LENGTH], hidden_states.shape[2] - kwargs[ROW_LENGTH])
        elif offsets is not None and hidden_states.stride(2) == 1:
            (rows, _, length), taps = hidden_states.shape, weight.shape[1]
            width = taps if dilation == 1 else (taps - 1) * dilation
            new_tokens = (offsets[-1:] // rows).clamp_min(1)
            from_cache = (length - new_tokens == width) | (length == width)
            prefix = from_cache * (length - new_tokens)
            if kwargs.get("cu_seqlens") is None:
                offsets = with_row_prefix(offsets, new_tokens, prefix)
            else:
                assert_on_device(prefix == 0, AMBIGUOUS_TAIL)
        return convolve(hidden_states, _dilated(weight, dilation), bias, activation, offsets)


class causal_conv1d_update(nn.Module):
    """The convolution for a decode step. `conv_state`, [B, D, L], is updated in place."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        return _step(hidden_states, conv_state, weight, bias, activation)


class causal_conv1d_forward(nn.Module):
    """The convolution and the update of its cache. The cache keeps only tokens of each row's last document."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,
        cache: Any,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **kwargs: Any,
    ) -> Tensor:
        refuse_op_keywords(kwargs)
        weight, bias = conv1d.weight.squeeze(1), conv1d.bias
        rows, _, new_tokens = hidden_states.shape
        recording = cache is not None and cache.is_recording_past(layer_idx)
        if new_tokens == 1 and cache is not None and not recording:
            state = cache.get_conv_state(layer_idx, state_idx=state_idx)
            if state is not None:
                cache.increase_count(layer_idx, state_idx)
                return _step(hidden_states, state, weight, bias, activation)

        weight = _dilated(weight, kwargs.get("dilation", 1))
        offsets = document_offsets(kwargs, hidden_states.device) if new_tokens > 1 else None
        if cache is None:
            return convolve(hidden_states, weight, bias, activation, offsets)
        if recording and offsets is not None:
            # The model then feeds the delta rule the last tokens one at a time, without saying where they stand.
            raise ValueError(RECORDED_PAST)

        window = cache.update_conv_state(
            hidden_states, layer_idx, state_idx=state_idx, conv_kernel_size=conv1d.kernel_size[0]
        )
        length = window.shape[2]
        if offsets is not None:
            offsets = with_row_prefix(offsets, new_tokens, length - new_tokens)
            state = cache.get_conv_state(layer_idx, state_idx=state_idx)
            row_ends = torch.arange(1, rows + 1, device=offsets.device) * length
            last_lengths = row_ends - offsets[last_documents(offsets, rows, length)]
            ages = torch.arange(state.shape[2], 0, -1, device=offsets.device)
            state.masked_fill_(ages > last_lengths[:, None, None], 0)
        return convolve(window, weight, bias, activation, offsets)[:, :, length - new_tokens :]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, offsets: Tensor | None) -> Tensor:
    """x is [B, D, T]."""
    return convolve_tokens(x.mT, weight, bias, activation, offsets).mT


def convolve_tokens(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    offsets: Tensor | None,
    cp_context: Any = None,
) -> Tensor:
    """x is [B, T, D]."""
    if activation not in FUSED_ACTIVATIONS:
        return _activate(convolve_tokens(x, weight, bias, None, offsets, cp_context), activation)
    if offsets is None:
        return ops.causal_conv1d(x, weight, bias, activation=activation, cp_context=cp_context)[0]
    return ops.causal_conv1d(join_rows(x), weight, bias, activation=activation, cu_seqlens=offsets)[0].view(x.shape)


def _step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if activation not in FUSED_ACTIVATIONS:
        return _activate(_step(x, state, weight, bias, None), activation)
    if needs_gradients(x, state, weight, bias):
        # The decode kernel has no backward.
        window = torch.cat([state.to(x.dtype), x], dim=2)
        state.copy_(window[:, :, x.shape[2] :])
        return convolve(window, weight, bias, activation, None)[:, :, state.shape[2] :]
    return ops.causal_conv1d_update(x.mT, state, weight=weight, bias=bias, activation=activation)[0].mT


def _activate(x: Tensor, activation: str | None) -> Tensor:
    from transformers.activations import ACT2FN

    return ACT2FN[activation](x)


def has_supported_span(conv1d: nn.Conv1d) -> bool:
    """Whether the kernel covers its taps, with their dilation."""
    return (conv1d.kernel_size[0] - 1) * conv1d.dilation[0] < MAX_WIDTH


def _dilated(weight: Tensor, dilation: int) -> Tensor:
    """The dense filter, [D, (W - 1) * dilation + 1], with zeros between the taps."""
    if dilation == 1:
        return weight
    channels, taps = weight.shape
    width = (taps - 1) * dilation + 1
    if dilation < 1 or width > MAX_WIDTH:
        raise ValueError(
            f"dilation is {dilation}, expected a positive one that keeps {taps} taps within {MAX_WIDTH} tokens"
        )
    dense = weight.new_zeros(channels, width)
    dense[:, ::dilation] = weight
    return dense
