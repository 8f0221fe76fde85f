"""Sparse attention's backward. With P the probabilities, per query:

    dS = P ⊙ (dO Vᵀ − Σ dO ⊙ O);    dQ = scale · dS K;    dK = scale · dSᵀ Q + Pᵀ dO

dQ and dK don't fit one program's registers together. So a first kernel sums dQ and stores P and dS for a slab of
queries, and a second makes dK from them, summed over the heads before it meets the atomics. A range's length is unknown
on the host, so its P and dS can't be stored: a third kernel computes them again.
"""

import functools
import math

from torch import Tensor

from .arguments import Attention
from .cache import Choice, choice_of
from .heads import even_slabs
from .key_gradient import add_pick_gradients, add_range_gradients
from .keys import Keys, keys_of
from .query_gradient import Slab, query_gradient, slab_of
from .sums import Sums, accumulate

SLAB_BYTES = 2**30


def attend_backward(x: Attention, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """dq, the keys' gradient in fp32 with k_rope's columns last, and Σ dO ⊙ O."""
    queries, heads, width = x.q.shape
    dq, delta, d_keys = x.q.new_empty(x.q.shape), lse.new_empty(lse.shape), lse.new_zeros(*x.kv.shape[:-1], width)
    keys = keys_of(x.kv, x.k_rope)
    stored_shape = (0 if x.indices is None else x.indices.shape[1], 2, -(-heads // 16) * 16)  # each pick's dS and P

    for rows in even_slabs(queries, math.prod(stored_shape) * x.q.itemsize, SLAB_BYTES):
        choice = choice_of(
            x.kv, *(None if y is None else y[rows] for y in (x.indices, x.starts, x.ends, x.block_table))
        )
        slab = slab_of(x.q[rows], d_out[rows], lse[rows], delta[rows], x.scale)
        stored = x.q.new_empty(slab.q.data.shape[0], *stored_shape)
        query_gradient(slab, choice, keys, out[rows], dq[rows], stored)
        accumulate(d_keys.view(-1, width), functools.partial(add_key_gradients, slab, choice, keys, stored))
        del stored
    return dq, d_keys, delta


def add_key_gradients(slab: Slab, choice: Choice, keys: Keys, stored: Tensor, sums: Sums) -> None:
    if choice.indices.size:
        add_pick_gradients(slab, choice, keys, stored, sums)
    if choice.starts is not None:
        add_range_gradients(slab, choice, keys, sums)
