"""Sparse attention's backward. With P the probabilities, per query:

    dS = P ⊙ (dO Vᵀ − Σ dO ⊙ O);    dQ = scale · dS K;    dK = scale · dSᵀ Q + Pᵀ dO

dQ and dK don't fit one program's registers together. So a first kernel sums dQ and stores P and dS for a slab of
queries, and a second makes dK from them, summed over the heads before it meets the atomics. A range's length is unknown
on the host, so its P and dS can't be stored: a third kernel computes them again.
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
    """dq and Σ dO ⊙ O. The keys' gradient is added to any d_keys: fp32 [rows, D], with k_rope's columns last."""
    queries, heads, _ = x.q.shape
    dq, delta, keys = x.q.new_empty(x.q.shape), lse.new_empty(lse.shape), keys_of(x.kv, x.k_rope)
    topk = 0 if x.indices is None or d_keys is None else x.indices.shape[1]
    stored_shape = (topk, 2, -(-heads // 16) * 16)  # each pick's dS and P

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
