"""Gluon's register layouts (MMA fragments) for a chunk's tiles on Hopper, with the matmuls and conversions on them.

A program is one warpgroup, and warp i holds sub-chunk i: the tokens 16 i to 16 i + 15. [64, ...] tiles go through
wgmma. [4, 16, ...] tiles go through mma.sync, each warp on its own sub-chunk. Layouts change within registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2, warpgroup_mma

from ..utils.sharing_sm90 import PLAIN, SHARED, reinterpret, unhoisted
from .solve import SUB_CHUNK, SUB_CHUNKS
from .workspace import TILE

# [64, 64] tiles: a wgmma's accumulator, and its left (A) operand in registers.
ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, ACC.value, 2))
# [4, 16, ...] tiles, for the mma.sync matmuls that each warp does on its own.
WARP_ACC = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))
WARP_LEFT = gl.constexpr(gl.DotOperandLayout(0, WARP_ACC.value, 2))
WARP_RIGHT = gl.constexpr(gl.DotOperandLayout(1, WARP_ACC.value, 2))


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def runs_layout(columns: int) -> gl.DistributedLinearLayout:
    """An accumulator's rows, with runs of eight adjacent columns for each thread: 16 bytes, for global memory."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64]][: 5 if columns == 64 else 6]
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, columns])


@gluon.jit
def indices(ROW_COUNT: gl.constexpr, COLUMN_COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    rows, columns = (
        gl.arange(0, ROW_COUNT, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, COLUMN_COUNT, gl.SliceLayout(0, LAYOUT)),
    )
    return rows[:, None], columns[None, :]


@gluon.jit
def unhoisted_indices(COLUMN_COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """An accumulator's 64 rows and its columns, for use in a loop that has no registers to spare."""
    i, j = indices(TILE, COLUMN_COUNT, LAYOUT)
    return unhoisted(i), unhoisted(j % 8) + j // 8 * 8


@gluon.jit
def block_indices() -> tuple[gl.tensor, gl.tensor]:
    """The rows [1, 16, 1] and the columns [1, 1, 16] of each warp's 16 × 16 block."""
    i, j = indices(SUB_CHUNK, SUB_CHUNK, gl.SliceLayout(0, WARP_ACC))
    return i[None, :, :], j[None, :, :]


@gluon.jit
def relabel(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Change the layout for one that has each element in the same thread."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def in_shared(x: gl.tensor) -> gl.shared_memory_descriptor:
    """x in shared memory. A wgmma may read it after the next `fence_async_shared`. Triton adds the thread barriers."""
    return gl.allocate_shared_memory(x.dtype, x.shape, SHARED, x)


@gluon.jit
def matmul(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    COLUMNS: gl.constexpr = right.shape[1]
    RESULT: gl.constexpr = accumulator_layout(COLUMNS)
    left = relabel(left, gl.DotOperandLayout(0, RESULT, 2))
    return warpgroup_mma(left, right, gl.zeros((TILE, COLUMNS), gl.float32, RESULT), use_acc=False)


@gluon.jit
def start_matmul(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """An asynchronous wgmma with a [64, 64] result. The left operand may be in shared memory too."""
    return warpgroup_mma(left, right, gl.zeros((TILE, TILE), gl.float32, ACC), use_acc=False, is_async=True)


@gluon.jit
def transposed(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.permute((1, 0))


@gluon.jit
def warp_matmul(left: gl.tensor, right: gl.tensor, total: gl.tensor = None) -> gl.tensor:
    if total is None:
        total = gl.zeros((SUB_CHUNKS, SUB_CHUNK, right.shape[2]), gl.float32, WARP_ACC)
    return mma_v2(relabel(left, WARP_LEFT), relabel(right, WARP_RIGHT), total)


@gluon.jit
def span(token: gl.tensor, anchor: gl.tensor, column: gl.tensor) -> gl.tensor:
    """An fp16 0/1 matrix: 1 where min(token, anchor) < column ≤ max(token, anchor). The anchor may be −1."""
    # Two columns at a time. Small integers, read as fp16 bits, keep their order. −1 is a NaN, and compares false.
    return gl.inline_asm_elementwise(
        """{ .reg .b32 token, anchor, columns;
        prmt.b32 token, $1, $1, 0x1010;
        prmt.b32 anchor, $3, $3, 0x1010;
        mad.lo.u32 columns, $5, 0x10001, 0x10000;
        set.le.f16x2.f16x2 token, columns, token;
        set.le.f16x2.f16x2 anchor, columns, anchor;
        xor.b32 $0, token, anchor; }""",
        "=r,r,r,r,r,r,r",
        [token, anchor, column],
        gl.float16,
        True,
        2,
    )


@gluon.jit
def lower_triangle(x: gl.tensor) -> gl.tensor:
    """A 16-bit [64, 64] tile with zeros above its diagonal."""
    i, j = unhoisted_indices(TILE, ACC)
    return gl.inline_asm_elementwise(
        """{ .reg .b32 row, columns;
        prmt.b32 row, $2, $2, 0x1010;
        mad.lo.u32 columns, $4, 0x10001, 0x10000;
        set.le.u32.f16x2 row, columns, row;
        and.b32 $0, $1, row; }""",
        "=r,r,r,r,r,r",
        [x, i, j],
        x.dtype,
        True,
        2,
    )


@gluon.jit
def own_blocks(x: gl.tensor) -> gl.tensor:
    """[4, 16, 16] from [64, 64]: each warp's diagonal block."""
    block = gl.arange(0, SUB_CHUNKS, gl.SliceLayout(1, gl.SliceLayout(2, WARP_ACC)))[:, None][:, :, None]
    for bit in gl.static_range(1, -1, -1):
        first, second = gl.split(x.reshape(SUB_CHUNKS, SUB_CHUNK, 2, SUB_CHUNK << bit).permute(0, 1, 3, 2))
        x = gl.where(block >> bit & 1 == 0, relabel(first, WARP_ACC), relabel(second, WARP_ACC))
    return x


@gluon.jit
def widen(x: gl.tensor) -> gl.tensor:
    """bf16 x in fp32, in one instruction for each element. Triton takes two for every other one."""
    return gl.inline_asm_elementwise(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=&r,=r,r", [x], gl.float32, True, 2
    )


@gluon.jit
def as_rows(vector: gl.shared_memory_descriptor) -> gl.tensor:
    """[64, 1], to scale an accumulator's rows."""
    return vector.load(gl.SliceLayout(1, ACC))[:, None]


@gluon.jit
def as_columns(vector: gl.shared_memory_descriptor) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, ACC))[None, :]


@gluon.jit
def in_shared_vector(x: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, x.shape, PLAIN, x)


@gluon.jit
def as_right(x: gl.tensor) -> gl.tensor:
    """A 16-bit `warp_matmul` result as the next one's right (B) operand. movmatrix transposes each 8 × 8 block."""
    moved = gl.inline_asm_elementwise("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [x], x.dtype, True, 2)
    return moved.reshape(SUB_CHUNKS, 2, 8, 2, 8).permute(0, 1, 4, 3, 2).reshape(SUB_CHUNKS, SUB_CHUNK, SUB_CHUNK)


@gluon.jit
def kept_where(mask: gl.tensor, x: gl.tensor) -> gl.tensor:
    """where(mask, x, 0) for a 16-bit x, without unpacking it. The two columns in a register must have the same mask."""
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r,r", [x, gl.where(mask, -1, 0)], x.dtype, True, 2)


@gluon.jit
def in_halves(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """[64, KP] as [KP / 64, 64, 64], which is how the swizzled layout stores it."""
    return reinterpret(tile, tile.dtype, (tile.shape[1] // TILE, TILE, TILE), SHARED)


@gluon.jit
def with_type(tile: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """The same memory as a wgmma operand of either 16-bit type."""
    return reinterpret(tile, DTYPE, tile.shape, SHARED)


@gluon.jit
def narrow(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    """fp32 x in 16 bits, two at a time. Triton converts single numbers, and the compilers don't always pair them."""
    if gl.float16 == DTYPE:
        x = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, True, 2)
    else:
        x = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)
    return x


@gluon.jit
def multiply(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """In bf16, two at a time."""
    return gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [x, y], gl.bfloat16, True, 2)


@gluon.jit
def multiply_add(x: gl.tensor, y: gl.tensor, total: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [x, y, total], gl.bfloat16, True, 2)
