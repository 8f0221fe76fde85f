"""The order in which a level of KDA's pairs (see `levels.py`) holds a chunk's tokens, in Gluon.

A level pairs *late* tokens, whose index has that level's bit set, with *early* ones. It loads q and k so that each
thread has one early and one late token. The 32 of either kind are *numbered* by their index without that bit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.fragments_sm90 import relabel
from ..common.solve import SUB_CHUNK, SUB_CHUNKS
from ..common.workspace import TILE
from ..utils.sharing_sm90 import reinterpret

HALF = gl.constexpr(TILE.value // 2)


@gluon.constexpr_function
def swizzled_for_levels(columns: int) -> gl.SharedLinearLayout:
    """The 128-byte swizzle, extended to 16 rows. ldmatrix then reads any near level's tokens with no bank conflict."""
    row = [[0, 1 << bit] for bit in range(6)]
    offsets = [*row, [1, 8], [2, 16], [4, 32], [8, 56], [16, 0], [32, 0]] + [[0, 64]] * (columns == 128)
    return gl.SharedLinearLayout(offsets, [], 1024)


@gluon.constexpr_function
def level_layout(level: int, columns: int) -> gl.DistributedLinearLayout:
    """An accumulator's layout, but for the rows: a thread's two differ in the level's bit."""
    tokens = [[1 << bit, 0] for bit in range(6) if bit != level]
    registers = [[0, channel] for channel in (1, 8, 16, 32, 64) if channel < columns] + [[1 << level, 0]]
    return gl.DistributedLinearLayout(registers, [[0, 2], [0, 4], *tokens[:3]], tokens[3:], [], [64, columns])


@gluon.constexpr_function
def half_layout(columns: int) -> gl.DistributedLinearLayout:
    """[32, columns]: one of a thread's two rows in an accumulator."""
    registers = [[0, channel] for channel in (1, 8, 16, 32, 64) if channel < columns]
    lanes = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [16, 0]], [], [32, columns])


@gluon.jit
def channel_half(tile: gl.shared_memory_descriptor, half: gl.tensor) -> gl.shared_memory_descriptor:
    """64 channels of q or k."""
    return reinterpret(tile, tile.dtype, (tile.shape[1] // TILE, TILE, TILE), swizzled_for_levels(TILE)).index(half)


@gluon.jit
def token_at(number: gl.tensor, is_late: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    return (number >> LEVEL << (LEVEL + 1)) | (is_late << LEVEL) | (number & ((1 << LEVEL) - 1))


@gluon.jit
def number_of(token: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    return (token >> (LEVEL + 1) << LEVEL) | (token & ((1 << LEVEL) - 1))


@gluon.jit
def early_and_late(x: gl.tensor, LEVEL: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """[32, C] each, from 64 rows."""
    COLUMNS: gl.constexpr = x.shape[len(x.shape) - 1]
    x = x.reshape(TILE >> (LEVEL + 1), 2, 1 << LEVEL, COLUMNS).permute(0, 2, 3, 1)
    early, late = gl.split(x.reshape(HALF, COLUMNS, 2))
    return relabel(early, half_layout(COLUMNS)), relabel(late, half_layout(COLUMNS))


@gluon.jit
def load_level(tile: gl.shared_memory_descriptor, LEVEL: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    return early_and_late(tile.load(level_layout(LEVEL, tile.shape[1])), LEVEL)


@gluon.jit
def unstacked(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The upper and the lower eight rows of each warp's MMA tile."""
    return early_and_late(x, 3)


@gluon.jit
def stacked(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = upper.shape[1]
    both = gl.join(upper, lower).reshape(SUB_CHUNKS, 8, COLUMNS, 2)
    return both.permute(0, 3, 1, 2).reshape(SUB_CHUNKS, SUB_CHUNK, COLUMNS)
