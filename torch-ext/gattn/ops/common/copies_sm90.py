"""Copies of a chunk's tiles between global and shared memory, for the Gluon kernels.

The stride from one row to the next is a constant. A thread then needs one address for a tile, and its other rows are
immediate offsets. With an address for each row, every copy would wait for the one before it to release its registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..utils.sharing_sm90 import ROWS, async_load, unhoisted
from ..utils.tiles import Strided
from .fragments_sm90 import indices
from .workspace import TILE, TRIANGLES_WIDTH


@gluon.jit
def tile_indices(COLUMNS: gl.constexpr, COUNT: gl.constexpr = TILE) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """In the layout ROWS: a thread's first row, how far each of its rows is from that one, and the columns."""
    i, j = indices(COUNT, COLUMNS, ROWS)
    return unhoisted(i % 16), i // 16 * 16, j


@gluon.jit
def row_pointers(first: gl.tensor, STRIDE: gl.constexpr, own: gl.tensor, step: gl.tensor, j: gl.tensor) -> gl.tensor:
    """&first[own + step, j], where `step` is the same in all threads."""
    return first + (own * STRIDE + j) + step * STRIDE


@gluon.jit
def times_stride(index: gl.tensor, stride: gl.tensor, ALIGNMENT: gl.constexpr) -> gl.tensor:
    """In 64 bits. Triton 3.9 would widen every stride ahead of a loop, and the upper halves would spill."""
    stride = gl.to_tensor(stride)
    if stride.dtype == gl.int32:
        # The same number, but Triton knows its alignment again. A `multiple_of` hint is lost when its op is folded.
        stride = (unhoisted(stride).to(gl.uint32) // ALIGNMENT * ALIGNMENT).to(gl.int32)
    return index.to(gl.int64) * stride


@gluon.jit
def token_start(
    x: Strided, batch: gl.tensor, token: gl.tensor, head: gl.tensor, ALIGNMENT: gl.constexpr = 8
) -> gl.tensor:
    """`token_pointers` for one token, in a loop with no registers to spare. x's strides are multiples of ALIGNMENT."""
    offset = times_stride(batch, x.batch_stride, ALIGNMENT) + times_stride(head, x.head_stride, ALIGNMENT)
    return x.data + (offset + times_stride(token, x.token_stride, ALIGNMENT))


@gluon.jit
def load_scalar(x: Strided, place: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    """A chunk's numbers of x [B, T, HV], in x's type. `place` has its batch, first token, count and head."""
    t = unhoisted(gl.arange(0, TILE, LAYOUT))
    return gl.load(token_start(x, place.batch, place.first, place.head, 1) + t * x.token_stride, t < place.count, 0.0)


@gluon.jit
def copy_in(
    tile: gl.shared_memory_descriptor, first: gl.tensor, STRIDE: gl.constexpr, rows: gl.tensor, columns: gl.tensor
) -> None:
    """With cp.async. The tile is zero past the given rows, and past the columns, which are a multiple of 16."""
    own, step, j = tile_indices(tile.shape[1], tile.shape[0])
    async_load(tile, row_pointers(first, STRIDE, own, step, j), (own < rows - step) & (j < columns))


@gluon.jit
def copy_out(
    tile: gl.shared_memory_descriptor, first: gl.tensor, STRIDE: gl.constexpr, rows: gl.tensor, columns: gl.tensor
) -> None:
    own, step, j = tile_indices(tile.shape[1])
    gl.store(row_pointers(first, STRIDE, own, step, j), tile.load(ROWS), (own < rows - step) & (j < columns))


@gluon.jit
def copy_tokens_in(
    tile: gl.shared_memory_descriptor,
    x: Strided,
    batch: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    head: gl.tensor,
    first_channel: gl.tensor,
    CHANNELS: gl.constexpr,
) -> None:
    """x comes from `with_constant_stride`, or is None."""
    if x is not None:
        start = token_start(x, batch, first, head) + first_channel
        copy_in(tile, start, x.token_stride, count, CHANNELS - first_channel)


@gluon.jit
def store_rows(workspace: gl.tensor, row: gl.tensor, count: gl.tensor, tile: gl.shared_memory_descriptor) -> None:
    """A chunk's rows of a head-major workspace that is as wide as the tile."""
    WIDTH: gl.constexpr = tile.shape[1]
    copy_out(tile, workspace + row * WIDTH, WIDTH, count, WIDTH)


@gluon.jit
def triangle_places(
    triangles: gl.tensor, row: gl.tensor, count: gl.tensor, LOWER: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Pointers into `CompactTerms.triangles` for a chunk's scores (LOWER) or its Tᵀ, and which of them are stored."""
    own, step, j = tile_indices(TILE)
    block, diagonal = j // 8, (own + step) >> 3
    pointers = row_pointers(triangles + row * TRIANGLES_WIDTH + (0 if LOWER else 8), TRIANGLES_WIDTH, own, step, j)
    return pointers, (own < count - step) & (block <= diagonal if LOWER else block >= diagonal)
