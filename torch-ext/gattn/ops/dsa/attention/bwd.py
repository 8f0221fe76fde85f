"""Sparse attention's backward: its equations, and the order of its kernels. With P the probabilities, per query:

    delta = Σ dO ⊙ O;    dS = P ⊙ (dO Vᵀ − delta);    dQ = scale · dS K;    dKV = scale · dSᵀ Q + Pᵀ dO

The values are the keys' first columns, so dK and dV are one tensor. Hopper has one kernel for it all, in
`bwd_sm90.py`. Without warp specialisation dQ and dKV don't fit one program's registers, so for each slab of queries:

1. `query_gradient_kernel` computes dQ, and stores P and dS of the top-k keys.
2. `topk_gradient_kernel` computes those keys' dKV from P and dS, and sums it over the heads before the atomics.
3. `range_gradient_kernel` computes dKV for the dense ranges. It recomputes P and dS, which can't be stored because the
   host doesn't know the ranges' lengths.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...utils.hopper import gluon_for_hopper
from ...utils.stage import Stage, portable
from ..common.arguments import Attention
from ..common.cache import KeySelection, selection_of
from ..common.keys import Keys, keys_of
from ..common.slabs import even_slabs
from ..common.sums import Sums, accumulate
from . import hopper_backward
from .bwd_dkv import add_range_gradients, add_topk_gradients
from .bwd_dq import Slab, query_gradient, slab_of

SLAB_BYTES = 2**30


def attend_backward(x: Attention, out: Tensor, lse: Tensor, d_out: Tensor, dq: Tensor, d_keys: list[Tensor]) -> Tensor:
    """Write dq and d_keys, which holds the gradients of kv and any k_rope, or none for frozen keys. Returns delta."""
    delta, keys = lse.new_empty(lse.shape), keys_of(x.kv, x.k_rope, x.block_table)
    whole = slab_of(x.q, d_out, lse, delta, x.scale)
    BACKWARD.choose(x, whole, keys, bool(d_keys))(x, whole, keys, out, dq, d_keys)
    return delta


def launch_portable(x: Attention, whole: Slab, keys: Keys, out: Tensor, dq: Tensor, d_keys: list[Tensor]) -> None:
    queries, heads, width = x.q.shape
    rows = x.kv.shape[:-1].numel() if d_keys else 0
    in_place = len(d_keys) == 1 and d_keys[0].dtype == torch.float32  # that gradient serves as the sums
    sums = d_keys[0].zero_().view(rows, width) if in_place else dq.new_zeros(rows, width, dtype=torch.float32)
    topk = x.indices.shape[1] if x.indices is not None and d_keys else 0
    stored_shape = (topk, 2, -(-heads // 16) * 16)  # dS and P for each top-k position and head

    for in_slab in even_slabs(queries, math.prod(stored_shape) * x.q.itemsize, SLAB_BYTES):
        selection = selection_of(
            x.kv, *(None if y is None else y[in_slab] for y in (x.indices, x.starts, x.ends, x.block_table))
        )
        q, d_out, lse, delta = (y.data[in_slab] for y in (whole.q, whole.d_out, whole.lse, whole.delta))
        slab = slab_of(q, d_out, lse, delta, x.scale)
        stored = q.new_empty(len(q), *stored_shape) if topk else None
        query_gradient(slab, selection, keys, out[in_slab], dq[in_slab], stored)
        if d_keys:
            accumulate(sums, functools.partial(add_key_gradients, slab, selection, keys, stored))
        del stored
    if not in_place:
        for gradient, columns in zip(d_keys, sums.tensor_split([x.kv.shape[-1]], 1), strict=False):
            gradient.copy_(columns.view(gradient.shape))


BACKWARD: Stage[Callable[..., None]] = Stage(
    "Sparse attention's backward",
    gluon_for_hopper(lambda *_: hopper_backward.attend_backward, hopper_backward.unmet_need),
    portable(lambda *_: launch_portable),
)


def add_key_gradients(slab: Slab, selection: KeySelection, keys: Keys, stored: Tensor | None, sums: Sums) -> None:
    if stored is not None:
        add_topk_gradients(slab, selection, keys, stored, sums)
    if selection.starts is not None:
        add_range_gradients(slab, selection, keys, sums)
