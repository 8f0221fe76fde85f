"""The WY form's backward for one chunk and head, as far as no decay enters it. Every delta rule's kernels call it.

    dv = Tᵀ d_v_new;    d_scores = do v_newᵀ;    dM = −dv v_newᵀ

The last two give the lower and the upper triangle of the gradient of the pairs [64, 64] (see `ChunkRecord`).
"""

import triton
import triton.language as tl

from ..utils.tiles import Strided, load_tokens, to_operand, token_pointers
from .workspace import TILE, ChunkRecord, load_rows

# dbeta = dv · v_new / beta has no large terms that cancel, even when keys repeat, but needs a beta this far from zero.
# For a smaller beta, dbeta is summed over the places where beta is used: the pairs, and the update of the state.
DIVISIBLE_BETA = tl.constexpr(1 / 16)


@triton.jit
def pair_gradients(
    ut_transform: tl.tensor,
    d_v_new: tl.tensor,
    do: Strided,
    dv: Strided,
    scale: tl.tensor,
    record: ChunkRecord,
    batch: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    V: tl.constexpr,
    VP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write dv. Return the gradient of the pairs, without the earlier token's beta, and dv · v_new."""
    operand: tl.constexpr = d_v_new.dtype.element_ty
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    rounded = load_rows(ut_transform, row, i < count, TILE)
    remainder = load_rows(record.remainder, row, i < count, TILE)
    lower, upper = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for offset in range(0, VP, TILE):
        values, place = offset + j, row * VP + (i * VP + offset + j)
        mask = (i < count) & (values < V)
        d_out = to_operand(load_tokens(do, batch, first + i, head, values, mask), operand)
        v_new_tile = tl.load(record.v_new + place, mask=i < count, other=0.0)
        d_v_new_tile = tl.load(d_v_new + place, mask=i < count, other=0.0)
        d_value = tl.dot(remainder, d_v_new_tile, tl.dot(rounded, d_v_new_tile))
        lower = tl.dot(d_out, v_new_tile.T, lower)
        upper = tl.dot(v_new_tile, to_operand(d_value, operand).T, upper)
        tl.store(token_pointers(dv, batch, first + i, head) + values, d_value, mask=mask)
    return tl.where(j <= i, lower * scale, -upper), tl.sum(tl.where(i == j, upper, 0.0), 1)


@triton.jit
def beta_gradient(uses: tl.tensor, dv_dot_v_new: tl.tensor, betas: tl.tensor) -> tl.tensor:
    """`uses` is pairs ⊙ d_pairs. For a small beta, the caller must still add the term from the state's update."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    summed = tl.sum(tl.where(j <= i, uses, 0.0), 0) + tl.sum(tl.where(j > i, uses, 0.0), 1)
    divisible = tl.abs(betas) >= DIVISIBLE_BETA
    return tl.where(divisible, dv_dot_v_new / tl.where(divisible, betas, 1.0), summed)
