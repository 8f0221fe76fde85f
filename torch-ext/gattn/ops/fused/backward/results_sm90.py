"""The last part of a step: from the gradients on chip, back through the fused options, to global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.fragments_sm90 import indices, narrow, relabel, widen
from ...common.gate import NORM_EPS
from ...common.workspace import TILE
from ...utils.sharing_sm90 import unhoisted
from .layouts_sm90 import in_each_warp, run_dots, whole_rows
from .pipeline_sm90 import Place

# Between the value heads of a group, dq and dk wait in bf16, for which there are registers. Each head then adds a
# rounding error, so in larger groups they wait in fp32, and spill.
LARGEST_ROUNDED_GROUP = gl.constexpr(4)


@gluon.jit
def carried(x: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """dq or dk, as it waits for the group's next value head."""
    return narrow(x) if GROUP <= LARGEST_ROUNDED_GROUP else x


@gluon.jit
def plus_earlier_heads(x: gl.tensor, earlier: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    if GROUP > 1:
        x += widen(earlier) if GROUP <= LARGEST_ROUNDED_GROUP else earlier
    return x


@gluon.jit
def row_places(
    count: gl.tensor, STRIDE: gl.constexpr, ROWS: gl.constexpr, VARIANT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The offsets and the mask of a chunk's [64, KP] in the layout `whole_rows`, with one address for each thread."""
    i, j = indices(TILE, VARIANT.KP, ROWS)
    own, step = unhoisted(i % (4 * gl.num_warps())), i // (4 * gl.num_warps()) * (4 * gl.num_warps())
    return (own * STRIDE + j) + step * STRIDE, (own < count - step) & (j < VARIANT.K)


@gluon.jit
def store_key_gradient(
    out: gl.tensor, dx: gl.tensor, x: gl.tensor, place: Place, GROUP: gl.constexpr, VARIANT: gl.constexpr
) -> None:
    """dx [64, KP] is the gradient of the raw x with its norm held fixed. x is in the layout `whole_rows`."""
    ROWS: gl.constexpr = whole_rows(gl.num_warps())
    HEADS: gl.constexpr = VARIANT.HV // GROUP
    if VARIANT.NORMALIZE:
        dx, x = gl.convert_layout(dx, ROWS), widen(x)
        along_x = gl.sum(run_dots(x, dx), 1) / (gl.sum(run_dots(x, x), 1) + NORM_EPS)
        dx = narrow(dx - x * relabel(along_x, gl.SliceLayout(1, ROWS))[:, None])
    else:
        dx = gl.convert_layout(narrow(dx), ROWS)
    offsets, mask = row_places(place.count, HEADS * VARIANT.K, ROWS, VARIANT)
    gl.store(out + (place.token * HEADS + place.head // GROUP) * VARIANT.K + offsets, dx, mask)


@gluon.jit
def store_scalars(out: gl.tensor, x: gl.tensor, place: Place, HV: gl.constexpr) -> None:
    t = unhoisted(gl.arange(0, TILE, in_each_warp(gl.num_warps())))
    gl.store(out + (place.token * HV + place.head) + t * HV, x, t < place.count)
