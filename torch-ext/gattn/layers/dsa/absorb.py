"""MLA's weight absorption: the matrix of `kv_b_proj` goes into the queries and outputs, so that the keys stay latent.

A plain linear, transformers' fp8 one and PEFT's LoRA on either are read at each call, so that any write to their
weights takes effect. Any other wrapper, or one with a hook, is called on the identity to get its matrix. Whatever it
does to its weights is then in the result, and has gradients.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.dsa.absorb import Factored
from ...ops.utils.op import PLAIN_TENSORS
from ...ops.utils.private import assert_on_device
from ..calls import in_graph, warn
from ..hooks import WEIGHT_MOVERS, hooks_of, is_watched
from .refusals import UnsupportedCall

# The deviation from linearity that is tolerated, relative to the result's norm. Rounding to bf16 is a tenth of it.
NONLINEARITY = 0.03
NOT_LINEAR = "gattn's attention needs a kv_b_proj that is linear and has no bias"
# These hooks move, cast or build weights, and take no interest in the input's values.
PLUMBING = (*WEIGHT_MOVERS, "torch.", "transformers.")


def factors_of(projection: Any) -> Factored | None:
    """The projection's weights, or None unless they are all that its call depends on."""
    if not _is_untouched(projection):
        return None
    kind = type(projection)
    if kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer":
        return _with_lora(projection)
    is_fp8 = kind.__name__ == "FP8Linear" and kind.__module__ == "transformers.integrations.finegrained_fp8"
    if not (kind is nn.Linear or is_fp8) or type(projection.weight) not in PLAIN_TENSORS or projection.bias is not None:
        return None
    weight = projection.weight
    if weight.element_size() > 1:
        return Factored(weight)
    if not is_fp8 or weight.dtype != torch.float8_e4m3fn or not projection.weight_scale_inv.is_floating_point():
        return None
    block = projection.block_size or weight.shape
    blocks = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
    scales = projection.weight_scale_inv
    return Factored(weight, scales.float().view(blocks), *block) if scales.numel() == math.prod(blocks) else None


def _with_lora(layer: Any) -> Factored | None:
    """For at most one active adapter, with no variant such as DoRA and no dropout at work."""
    base = factors_of(layer.base_layer)
    if base is None or (layer.disable_adapters and layer.merged):  # PEFT's own call would first unmerge it
        return None
    names = [] if layer.disable_adapters or layer.merged else [x for x in layer.active_adapters if x in layer.lora_A]
    if not names:
        return base
    name = names[0]
    a, b, dropout = factors_of(layer.lora_A[name]), factors_of(layer.lora_B[name]), layer.lora_dropout[name]
    drops = type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training)
    if len(names) > 1 or name in layer.lora_variant or a is None or b is None or drops or not _is_untouched(dropout):
        return None
    return base._replace(lora_a=a.weight, lora_b=b.weight, lora_scale=float(layer.scaling[name]))


def probed_matrix(projection: Any, width: int, like: Tensor, optional: bool) -> Tensor:
    """W [out, width], such that projection(x) = x @ Wᵀ.

    A hook on the projection would see the identity. If the layer is `optional`, it refuses such a call, so that the
    stock attention runs and the hook sees the tokens. Otherwise it warns.
    """
    if any(name.rpartition(".")[2] == "bias" for name, _ in projection.named_parameters()):
        raise UnsupportedCall(NOT_LINEAR)
    if any(is_watched(module, PLUMBING) for module in projection.modules()):
        message = "gattn's attention shows a hook on kv_b_proj an identity matrix in place of the tokens"
        if optional:
            raise UnsupportedCall(message)
        warn(message)

    # Two more rows test that it is linear: zeros, and alternating signs. The signs have the norm of a real input, and
    # are quantised as the identity is.
    identity = torch.eye(width, dtype=like.dtype, device=like.device)
    signs = (1 - 2 * (torch.arange(width, device=like.device) % 2)).to(like.dtype)
    probe = torch.cat([identity, signs[None], torch.zeros_like(signs)[None]])
    if (unit := _exact_unit(projection, like)) is None:
        result = projection(probe[None])[0]
    else:
        result = projection(probe[None] * unit.to(like.dtype))[0]
        result = (result.float() / unit).to(result.dtype)
    transposed, of_signs, of_zeros = result.split([width, 1, 1])

    with torch.no_grad():
        faulty = (of_zeros.abs() > 0).any()
        if any(isinstance(module, nn.Dropout) and module.training and module.p for module in projection.modules()):
            warn("gattn's attention draws one mask for all tokens from the dropout in kv_b_proj")
        else:
            missed = (signs[:, None] * transposed).sum(0, dtype=torch.float32) - of_signs
            faulty |= missed.norm() > NONLINEARITY * of_signs.float().norm()
    if in_graph(like):
        assert_on_device(~faulty, NOT_LINEAR)
    elif faulty:
        raise UnsupportedCall(NOT_LINEAR)
    return transposed.T


def _exact_unit(projection: Any, like: Tensor) -> Tensor | None:
    """Under a static fp8 scale for activations, an input near 1 that is quantised exactly. 1 could be off by 6%."""
    for module in projection.modules():
        if isinstance(scale := getattr(module, "activation_scale", None), Tensor) and not scale.is_meta:
            scale = scale.detach().to(like.device, torch.float32).reshape(())
            return scale * (-scale.log2()).round().clamp(-6, 8).exp2()
    return None


def _is_untouched(module: nn.Module) -> bool:
    return "forward" not in module.__dict__ and not hooks_of(module)
