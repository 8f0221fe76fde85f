"""RoPE on some of each head's columns, after an optional RMS norm with no weight: one kernel, for the layers.

The backward is the same kernel: it rotates by the opposite angles, and then applies the norm's Jacobian.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..utils.autograd import reference_gradients, save, saved
from ..utils.launch import launch
from ..utils.op import BackwardOp, Gradients, Op, needs_gradients
from ..utils.replay import replayed_tensor
from ..utils.tiles import Strided, power_of_two, strided, token_pointers
from . import naive

ELEMENTS = 4096  # of a program's tile


class Rotation(NamedTuple):
    """A pair's two columns are neighbours if it is *interleaved*, and otherwise R / 2 apart."""

    cos: Tensor  # [B or 1, S, R / 2]. Neither gets a gradient
    sin: Tensor
    first: int  # of the R rotated columns
    from_interleaved: bool
    to_interleaved: bool
    inverse: bool = False
    eps: float | None = None  # of the norm


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x [B, S, H, D] in its own type. Learned angles take the PyTorch reference, which has gradients for them."""
    if needs_gradients(rotation.cos, rotation.sin):
        return run_reference(x, rotation)
    return rope_op(x, rotation)


def run_kernel(x: Tensor, rotation: Rotation) -> Tensor:
    return launch_rope(x, rotation, None)


def run_reference(x: Tensor, rotation: Rotation) -> Tensor:
    return naive.rope(x, *rotation)


def run_backward_kernel(d_out: Tensor, x: Tensor | None, rotation: Rotation) -> list[Tensor]:
    back = rotation._replace(from_interleaved=rotation.to_interleaved, to_interleaved=rotation.from_interleaved)
    return [launch_rope(d_out, back._replace(inverse=not rotation.inverse), x)]


def run_backward_reference(d_out: Tensor, x: Tensor | None, rotation: Rotation) -> list[Tensor]:
    return reference_gradients(lambda x: [run_reference(x, rotation)], {"x": d_out if x is None else x}, [d_out])


def backward(ctx: Any, d_out: Tensor) -> Gradients:
    return {"x": rope_backward_op(d_out, *saved(ctx))[0]}


rope_op = Op(
    "rope",
    kernels=replayed_tensor(run_kernel),
    reference=run_reference,
    fake=lambda x, _: x.new_empty(x.shape),
    eager=True,
)
rope_backward_op = BackwardOp(
    "rope_backward",
    kernels=run_backward_kernel,
    reference=run_backward_reference,
    fake=lambda d_out, *_: [d_out.new_empty(d_out.shape)],
    eager=True,
)
rope_op.define_backward(
    lambda ctx, out, x, rotation: save(ctx, None if rotation.eps is None else x, rotation), backward
)


def launch_rope(x: Tensor, rotation: Rotation, normed: Tensor | None) -> Tensor:
    (rows, length, heads, width), out = x.shape, x.new_empty(x.shape)
    tile = min(power_of_two(heads), max(ELEMENTS // power_of_two(width), 1))
    cos, sin = (angles.expand(rows, length, -1) for angles in (rotation.cos, rotation.sin))
    launch(rope_kernel, rows * length * triton.cdiv(heads, tile))(
        strided(x),
        None if normed is None else strided(normed),
        strided(out),
        strided(cos),
        strided(sin),
        rotation.eps,
        length,
        H=heads,
        D=width,
        FIRST=rotation.first,
        PAIRS=cos.shape[2],
        FROM_INTERLEAVED=rotation.from_interleaved,
        TO_INTERLEAVED=rotation.to_interleaved,
        SIGN=-1 if rotation.inverse else 1,
        HEADS=tile,
        COLUMN_TILE=power_of_two(width),
        PAIR_TILE=power_of_two(cos.shape[2]),
    )
    return out


@triton.jit
def load_pairs(
    rows: tl.tensor, exists: tl.tensor, PAIRS: tl.constexpr, TILE: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pairs' first and second elements [heads, TILE], in fp32."""
    if INTERLEAVED:
        columns = tl.arange(0, 2 * TILE)[None, :]
        a, b = tl.split(tl.load(rows + columns, exists & (columns < 2 * PAIRS), 0.0).reshape(rows.shape[0], TILE, 2))
    else:
        columns = tl.arange(0, TILE)[None, :]
        mask = exists & (columns < PAIRS)
        a, b = tl.load(rows + columns, mask, 0.0), tl.load(rows + PAIRS + columns, mask, 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def store_pairs(
    rows: tl.tensor, exists: tl.tensor, a: tl.tensor, b: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    if INTERLEAVED:
        columns = tl.arange(0, 2 * a.shape[1])[None, :]
        tl.store(rows + columns, tl.interleave(a, b), exists & (columns < 2 * PAIRS))
    else:
        columns = tl.arange(0, a.shape[1])[None, :]
        tl.store(rows + columns, a, exists & (columns < PAIRS))
        tl.store(rows + PAIRS + columns, b, exists & (columns < PAIRS))


@triton.jit
def mean_product(x: tl.tuple, y: tl.tuple, D: tl.constexpr) -> tl.tensor:
    """Over a head's columns, given as the unrotated ones and the pairs' two elements."""
    return ((tl.sum(x[0] * y[0], 1) + tl.sum(x[1] * y[1] + x[2] * y[2], 1)) / D)[:, None]


@triton.jit(do_not_specialize=["length"])
def rope_kernel(
    x: Strided,
    normed: Strided,  # in the norm's backward, the forward's input. x is then the gradient
    out: Strided,
    cos: Strided,  # with the pairs in the heads' place
    sin: Strided,
    eps: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    FROM_INTERLEAVED: tl.constexpr,
    TO_INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
) -> None:
    """A program takes one token and a block of its heads."""
    token, first_head = tl.program_id(0) // tl.cdiv(H, HEADS), tl.program_id(0) % tl.cdiv(H, HEADS) * HEADS
    row, token, heads = token // length, token % length, first_head + tl.arange(0, HEADS)[:, None]
    columns, pairs = tl.arange(0, COLUMN_TILE)[None, :], tl.arange(0, PAIR_TILE)[None, :]
    is_plain = (heads < H) & ((columns < FIRST) | ((columns >= FIRST + 2 * PAIRS) & (columns < D)))
    sources = token_pointers(x, row, token, heads)
    plain = tl.load(sources + columns, is_plain, 0.0).to(tl.float32)
    a, b = load_pairs(sources + FIRST, heads < H, PAIRS, PAIR_TILE, FROM_INTERLEAVED)
    c = tl.load(token_pointers(cos, row, token, pairs), pairs < PAIRS, 0.0).to(tl.float32)
    s = tl.load(token_pointers(sin, row, token, pairs), pairs < PAIRS, 0.0).to(tl.float32) * SIGN
    results = plain, a * c - b * s, b * c + a * s
    if normed is not None:  # dx = r · (dy − x · r² · mean(x ⊙ dy)), where r = 1 / rms(x)
        sources = token_pointers(normed, row, token, heads)
        a, b = load_pairs(sources + FIRST, heads < H, PAIRS, PAIR_TILE, TO_INTERLEAVED)
        primal = tl.load(sources + columns, is_plain, 0.0).to(tl.float32), a, b
        r = tl.rsqrt(mean_product(primal, primal, D) + eps)
        along = r * r * mean_product(primal, results, D)
        results = r * (results[0] - primal[0] * along), r * (results[1] - a * along), r * (results[2] - b * along)
    elif eps is not None:
        r = tl.rsqrt(mean_product((plain, a, b), (plain, a, b), D) + eps)
        results = r * results[0], r * results[1], r * results[2]
    targets = token_pointers(out, row, token, heads)
    tl.store(targets + columns, results[0], is_plain)
    store_pairs(targets + FIRST, heads < H, results[1], results[2], PAIRS, TO_INTERLEAVED)
