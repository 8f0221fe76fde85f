"""The matrix of `kv_b_proj`, which goes into the queries and the outputs so that the keys stay latent.

A wrapped projection (an adapter, a quantised or an offloaded linear) is called on the identity: whatever it does to its
weights, that is then in the result, and has gradients.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..calls import in_graph, warn
from ..hooks import hooks_of
from .refusals import Unservable

# Of a result's norm. Rounding to bf16 comes to a tenth of this.
NONLINEARITY = 0.03


def matrix_of(projection: Any, width: int, like: Tensor) -> Tensor:
    """W [out, width], such that projection(x) = x @ Wᵀ."""
    if _is_plain(projection):
        return projection.weight
    # Two more rows test that it is linear. Quantising them is exact, and the signs have the norm of a real input.
    identity = torch.eye(width, dtype=like.dtype, device=like.device)
    signs = (1 - 2 * (torch.arange(width, device=like.device) % 2)).to(like.dtype)
    probe = torch.cat([identity, signs[None], torch.zeros_like(signs)[None]])
    transposed, of_signs, of_zeros = projection(probe[None])[0].split([width, 1, 1])

    with torch.no_grad():
        faulty = (of_zeros.abs() > 0).any()
        if any(isinstance(part, nn.Dropout) and part.training and part.p for part in projection.modules()):
            warn("gattn's attention draws one mask for all tokens from the dropout in kv_b_proj")
        else:
            missed = (signs[:, None] * transposed).sum(0, dtype=torch.float32) - of_signs
            faulty |= missed.norm() > NONLINEARITY * of_signs.float().norm()
    message = "gattn's attention needs a kv_b_proj that is linear and has no bias"
    if in_graph(like):
        torch._assert_async(~faulty, message)
    elif faulty:
        raise Unservable(message)
    return transposed.T


def _is_plain(projection: Any) -> bool:
    return (
        type(projection) is nn.Linear
        and type(projection.weight) in (nn.Parameter, Tensor)
        and projection.bias is None
        and "forward" not in projection.__dict__
        and not hooks_of(projection)
    )
