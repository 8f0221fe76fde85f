"""Sparse attention's backward: its equations, and the order of its kernels. With P the probabilities, per query:

    delta = Σ dO ⊙ O;    dS = P ⊙ (dO Vᵀ − delta);    dQ = scale · dS K;    dKV = scale · dSᵀ Q + Pᵀ dO

The values are the keys' first columns, so dK and dV are one tensor. dQ and dKV don't fit one program's registers
together, so for each slab of queries:

1. `query_gradient_kernel` computes dQ, and stores P and dS of the top-k keys.
2. `topk_gradient_kernel` computes those keys' dKV from P and dS, and sums it over the heads before the atomics.
3. `range_gradient_kernel` computes dKV for the dense ranges. It recomputes P and dS, which can't be stored because the
   host doesn't know the ranges' lengths.
"""

import functools
import math

from torch import Tensor

from ..common.arguments import Attention
from ..common.cache import KeySelection, selection_of
from ..common.keys import Keys, keys_of
from ..common.slabs import even_slabs
from ..common.sums import Sums, accumulate
from .bwd_dkv import add_range_gradients, add_topk_gradients
from .bwd_dq import Slab, query_gradient, slab_of

SLAB_BYTES = 2**30


def attend_backward(
    x: Attention, out: Tensor, lse: Tensor, d_out: Tensor, d_keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns dq and delta. dKV is added to d_keys, if given: fp32 [rows, D], with k_rope's columns last."""
    queries, heads, _ = x.q.shape
    dq, delta, keys = x.q.new_empty(x.q.shape), lse.new_empty(lse.shape), keys_of(x.kv, x.k_rope, x.block_table)
    topk = 0 if x.indices is None or d_keys is None else x.indices.shape[1]
    stored_shape = (topk, 2, -(-heads // 16) * 16)  # dS and P for each top-k position and head

    for in_slab in even_slabs(queries, math.prod(stored_shape) * x.q.itemsize, SLAB_BYTES):
        selection = selection_of(
            x.kv, *(None if y is None else y[in_slab] for y in (x.indices, x.starts, x.ends, x.block_table))
        )
        slab = slab_of(x.q[in_slab], d_out[in_slab], lse[in_slab], delta[in_slab], x.scale)
        stored = x.q.new_empty(slab.q.data.shape[0], *stored_shape) if topk else None
        query_gradient(slab, selection, keys, out[in_slab], dq[in_slab], stored)
        if d_keys is not None:
            accumulate(d_keys, functools.partial(add_key_gradients, slab, selection, keys, stored))
        del stored
    return dq, delta


def add_key_gradients(slab: Slab, selection: KeySelection, keys: Keys, stored: Tensor | None, sums: Sums) -> None:
    if stored is not None:
        add_topk_gradients(slab, selection, keys, stored, sums)
    if selection.starts is not None:
        add_range_gradients(slab, selection, keys, sums)
