"""As much of Gluon as the delta rules and DSA's backward use, on Triton's interpreter. `install()` swaps it in.

It runs a kernel's arithmetic, its indexing and the protocol of its barriers. Layouts mean nothing here, and each
warpgroup is one thread, so it sees no race between warps and no miscompile. Shared memory starts as NaN, and the target
of a cp.async is NaN until its wait.
"""

import collections
import functools
import math
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype
from triton.runtime.jit import type_canonicalisation_dict

from helpers.interpreter import narrow, widen

SWIZZLED = ("NVMMASharedLayout", "SharedLinearLayout")
TURN = threading.Condition()  # one warpgroup runs at a time, until it waits on an mbarrier
errors = []  # of the running program's warpgroups. The first ends the others' waits


class Warpgroup(threading.local):
    def __init__(self):
        self.copies, self.groups = [], collections.deque()  # its cp.asyncs in flight


warpgroup = Warpgroup()


def values_of(x):
    if isinstance(x, SharedMemory):
        x = x.load()
    if not isinstance(x, tl.tensor):
        return np.asarray(plain(x))
    return widen(x.handle).data if x.type.is_block() else widen(x.handle).data.reshape(())


def tensor_of(values, dtype):
    values = np.ascontiguousarray(values)
    handle = narrow(values, dtype) if dtype == tl.bfloat16 else TensorHandle(values.astype(_get_np_dtype(dtype)), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(values.shape)))


def plain(x):
    if isinstance(x, tl.tensor):
        return x.handle.data.item()
    return plain(x.value) if isinstance(x, tl.constexpr) else x


def positions(shape, layout):
    """Of each element in memory. Swizzled tiles are stored a swizzle's width at a time."""
    shape = [plain(size) for size in shape]
    flat = np.arange(math.prod(shape))
    if plain(layout).kind not in SWIZZLED:
        return flat.reshape(shape)
    columns = plain(plain(layout).arguments[0]) // 2 if plain(layout).kind == "NVMMASharedLayout" else 64
    return flat.reshape(*shape[:-2], -1, shape[-2], columns).swapaxes(-2, -3).reshape(shape)


class SharedMemory:
    def __init__(self, memory, dtype, places, barriers=None):
        self.memory, self.dtype, self.places, self.barriers = (
            memory,
            dtype,
            places,
            {} if barriers is None else barriers,
        )
        self.shape, self.elements = places.shape, memory.view(_get_np_dtype(dtype))

    def view(self, places):
        return SharedMemory(self.memory, self.dtype, places, self.barriers)

    def index(self, i):
        return self.view(self.places[plain(i)])

    def slice(self, start, length, dim=0):
        return self.view(self.places.take(range(plain(start), plain(start) + plain(length)), dim))

    def permute(self, order):
        return self.view(self.places.transpose(order))

    def reinterpret(self, dtype, shape, layout):
        first = self.places.min() * self.elements.itemsize // (dtype.primitive_bitwidth // 8)
        return SharedMemory(self.memory, dtype, first + positions(shape, layout))

    _reinterpret = reinterpret

    def load(self, layout=None):
        handle = TensorHandle(self.elements[self.places], self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, list(self.shape)))

    def store(self, x):
        assert x.dtype == self.dtype and x.handle.data.shape == self.shape
        self.elements[self.places] = x.handle.data


def allocate_shared_memory(dtype, shape, layout, value=None):
    places = positions(shape, layout)
    tile = SharedMemory(np.full(places.size * dtype.primitive_bitwidth // 8, 255, np.uint8), dtype, places)
    tile.layout = layout
    if value is not None:
        tile.store(value)
    return tile


def async_load(tile, pointers, mask=True):
    warpgroup.copies.append((tile, tl.load(pointers, mask, 0.0)))
    tile.store(tensor_of(np.full(tile.shape, np.nan), tile.dtype))


def commit_group():
    warpgroup.groups.append(warpgroup.copies)
    warpgroup.copies = []


def wait_group(pending):
    while len(warpgroup.groups) > plain(pending):
        for tile, x in warpgroup.groups.popleft():
            tile.store(x)


def init_barrier(place, arrivals):
    place.barriers[place.places.item()] = SimpleNamespace(arrivals=plain(arrivals), arrived=0)


def invalidate_barrier(place):
    del place.barriers[place.places.item()]


def arrive(place, count=1):
    place.barriers[place.places.item()].arrived += count
    TURN.notify_all()


def arrive_when_landed(place, increment_count):
    commit_group()
    wait_group(0)
    arrive(place, count=128)


def wait(place, phase):
    barrier = place.barriers[place.places.item()]
    done = TURN.wait_for(lambda: errors or barrier.arrived // barrier.arrivals % 2 != plain(phase), timeout=60)
    assert done and not errors, "a warpgroup waits forever"


def warp_specialize(partitions, warps, registers):
    """It returns what the first partition does."""
    errors.clear()
    results = {}

    def run(function, arguments):
        with TURN, np.errstate(all="ignore"):
            try:
                results[function] = function(*arguments)
            except Exception as error:
                errors.append(error)
                TURN.notify_all()

    threads = [threading.Thread(target=run, args=partition) for partition in partitions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results[partitions[0][0]]


def mma(left, right, total, use_acc=True, **_):
    def operand(x):  # tensor cores truncate fp32 to tf32
        values = values_of(x).astype(np.float32)
        return (values.view(np.int32) & -0x2000).view(np.float32)

    assert left.dtype == right.dtype
    return tensor_of(operand(left) @ operand(right) + (values_of(total) if plain(use_acc) else 0), tl.float32)


def span(token, anchor, column):
    return (column <= token) ^ (column <= anchor)


def sum_squares(*terms):
    return functools.reduce(lambda total, x: values_of(tensor_of(total + x * x, tl.bfloat16)), terms, 0)


def transpose_blocks(x):
    return x.reshape(4, 2, 8, 2, 8).swapaxes(2, 4).reshape(x.shape)


# Each piece of inline PTX, by a part of its text.
ASSEMBLY = {
    "movmatrix": transpose_blocks,
    "and.b32 $0, $1, $2;": lambda x, mask: np.where(mask, x, 0),
    "mov.b32 $0, $1;": lambda x: x,
    "prefetch": np.zeros_like,
    "fma.rn.bf16x2 sum": sum_squares,
    "satfinite": lambda x: x.clip(-65504, 65504),
    "set.le.f16x2": span,
    "set.lt.f16x2": np.less,
    "set.le.u32": lambda x, row, column: np.where(column <= row, x, 0),
    "and.b32 $1, $2, 0xffff0000": lambda x: x,
    "cvt.rn.bf16x2.f32 $0, $2, $1;": lambda x: x,
    "cvt.rn.f16x2.f32 $0, $2, $1;": lambda x: x,
    "mul.rn.bf16x2 $0, $1, $2;": np.multiply,
    "fma.rn.bf16x2 $0": lambda x, y, total: x * y + total,
    "set.eq.u32": lambda x, numbers, mask, wanted: np.where(numbers & mask == wanted & 0xFFFF, x, 0),
}


def inline_asm_elementwise(text, constraints, arguments, dtype, is_pure, pack):
    (function,) = (function for part, function in ASSEMBLY.items() if part in text)
    result = function(*np.broadcast_arrays(*map(values_of, arguments)))
    if isinstance(dtype, tuple):
        return tuple(map(tensor_of, result, dtype))
    return tensor_of(result, dtype) if result.ndim else tl.cast(result.item(), dtype)


def jit(function=None, **options):
    if function is None:
        return lambda function: jit(function, **options)
    function.__globals__.setdefault("tl", tl)  # the interpreter looks for it
    return triton.jit(function, **options)


def constexpr_function(function):
    return lambda *arguments: function(*map(plain, arguments))


def layout_or_builtin(name):
    if name.endswith("Layout"):
        return type(name, (), {"kind": name, "__init__": lambda self, *given, **_: setattr(self, "arguments", given)})
    return getattr(tl, name)


def modules():
    def module(name, **members):
        made = ModuleType(name)
        vars(made).update(members)
        return made

    copies = {"async_load": async_load, "async_copy_global_to_shared": async_load}
    hopper = module(
        "triton.experimental.gluon.language.nvidia.hopper",
        async_copy=SimpleNamespace(
            **copies, commit_group=commit_group, wait_group=wait_group, mbarrier_arrive=arrive_when_landed
        ),
        mbarrier=SimpleNamespace(
            init=init_barrier,
            invalidate=invalidate_barrier,
            arrive=arrive,
            wait=wait,
            MBarrierLayout=layout_or_builtin("MBarrierLayout"),
        ),
        fence_async_shared=lambda: None,
        mma_v2=mma,
        warpgroup_mma=mma,
        warpgroup_mma_wait=lambda pending, deps: deps[0] if len(deps) == 1 else tuple(deps),
    )
    language = module(
        "triton.experimental.gluon.language",
        __getattr__=layout_or_builtin,
        shared_memory_descriptor=SharedMemory,
        allocate_shared_memory=allocate_shared_memory,
        arange=lambda start, end, layout: tl.arange(start, end),
        zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        convert_layout=lambda x, layout, assert_trivial=False: x,
        num_warps=lambda: tl.constexpr(4),
        to_tensor=lambda x: tl.cast(x, tl.int32),
        inline_asm_elementwise=inline_asm_elementwise,
        warp_specialize=warp_specialize,
    )
    gluon = module("triton.experimental.gluon", jit=jit, constexpr_function=constexpr_function, language=language)
    return [gluon, language, hopper]


def install():
    import triton.experimental.gluon.nvidia.hopper  # Triton's launcher imports it, through the real Gluon

    type_canonicalisation_dict["gl.constexpr"] = "constexpr"  # the interpreter sees annotations as text
    tl.block_type.layout = None
    sys.modules.update({module.__name__: module for module in modules()})
    triton.experimental.gluon = sys.modules["triton.experimental.gluon"]
