"""Make Triton's CPU interpreter agree with the GPU. For the tests and the demo: call `apply()` before any launch.

Unpatched, it treats bf16 as raw 16-bit integers in matmuls and arithmetic, has no bf16 constants, rounds casts to
bf16 and fp8 differently from torch, counts run-time loops with Python integers where the compiler has tensors, and
cannot take a run-time loop bound under numpy 2.4. It also spends most of its time on work that changes no result.
"""

import ast
import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def is_bf16(handle: TensorHandle) -> bool:
    return handle.dtype.scalar.name == "bf16"


def widen(handle: TensorHandle) -> TensorHandle:
    if not is_bf16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def narrow(data: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if dtype == tl.bfloat16:
        return TensorHandle(values.bfloat16().view(torch.int16).numpy().view(np.uint16), dtype)
    return TensorHandle(values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), dtype)


def truncating_dot(builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, total: TensorHandle, *_: object):
    """A slow `create_dot` that sums as Hopper's tensor cores do, for tests of what that loses (arXiv:2512.07004).

    An MMA adds 16 scalar products to the accumulator at a time. It truncates each term 25 bits below the largest one,
    and truncates their sum to fp32.
    """

    def cut(x, largest, bits):
        unit = np.ldexp(1.0, np.frexp(largest)[1] - 1 - bits)
        return np.trunc(x / unit) * unit

    left, right, sums = (widen(x).data.astype(np.float64) for x in (a, b, total))
    for start in range(0, left.shape[-1], 16):
        products = left[..., start : start + 16, None] * right[..., None, start : start + 16, :]
        terms = np.concatenate([sums[..., None, :], products], -2)
        sums = cut(terms, np.abs(terms).max(-2, keepdims=True), 25).sum(-2)
        sums = cut(sums, sums, 23)
    return TensorHandle(sums.astype(total.data.dtype), total.dtype.scalar)


def count_with_a_tensor(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
    """Start the body of `for i in range(...)` with `i = i`: the interpreter makes a tensor of what is assigned."""
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        name = ast.unparse(loop.target)
        assignment = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
        loop.body.insert(0, ast.copy_location(assignment, loop.target))
    return transformer.generic_visit(loop)


def patch_arithmetic() -> None:
    patch_tensor = interpreter._patch_lang_tensor
    dot, binary_op = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op
    cast, convert = InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def wide_binary_op(self, left, right, op):
        if not is_bf16(left):
            handle = binary_op(self, left, right, op)
            # A comparison is labelled with its operands' type, and Triton 3.9 refuses a mask spread from that.
            return TensorHandle(handle.data, tl.int1) if handle.data.dtype == bool else handle
        result = op(widen(left).data, widen(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else narrow(result, tl.bfloat16)

    def rounded_cast(self, source, dtype):
        if dtype.scalar == tl.bfloat16:
            return narrow(widen(source).data, tl.bfloat16)
        return cast(self, widen(source), dtype)

    def rounded_convert(self, source, dtype, rounding):
        if dtype.scalar == tl.float8e4nv and source.dtype.scalar in (tl.float32, tl.float16, tl.bfloat16):
            return narrow(widen(source).data, dtype.scalar)
        return convert(self, source, dtype, rounding)

    interpreter._patch_lang_tensor = patch_index
    GridExecutor.__call__ = np.errstate(all="ignore")(GridExecutor.__call__)  # a GPU makes inf and NaN in silence
    interpreter.ASTTransformer.visit_For = count_with_a_tensor
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    InterpreterBuilder.get_bf16 = lambda self, value: narrow(np.array([value]), tl.bfloat16)
    InterpreterBuilder.binary_op = wide_binary_op
    InterpreterBuilder.cast_impl = rounded_cast
    InterpreterBuilder.create_fp_to_fp = rounded_convert


def patch_language_once_a_launch() -> None:
    """Every call of a jit function searches all of `triton.language` for builtins that its module has yet to patch."""
    patch_language, launch, patched = interpreter._patch_lang, GridExecutor.__call__, set()

    def patch_if_new(function):
        # Triton's own functions reach the builtins through `core`, and all others through `tl`.
        module = function.__module__ if function.__module__.startswith("triton.") else None
        if module not in patched:
            patched.add(module)
            return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_if_new
    GridExecutor.__call__ = launch_afresh


def remember_types() -> None:
    """Every operation builds and validates its result's type anew, though a kernel has only a few."""
    numpy_type, new_block, new_tensor = interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__
    numpy_types, blocks, retyped, tensors = {}, {}, {}, {}

    def known_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    def known_block(self, element_ty, shape):
        # By repr, since a size of 4.0 is refused and yet equals 4.
        key = (element_ty.name, type(shape), *map(repr, shape))
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def known_block_of(self, element_ty):
        key = (self.name, element_ty.name)
        if key not in retyped:
            retyped[key] = tl.block_type(element_ty, self.shape)
        return retyped[key]

    interpreter._get_np_dtype = known_numpy_type
    tl.block_type.__init__ = known_block
    tl.block_type.with_element_ty = known_block_of
    tl.tensor.__init__ = known_tensor


class Slot:
    """Stands for a handle while a builtin is recorded. It has no data, so no record can depend on a value."""

    def __init__(self, index: int):
        self.index = index


class Record:
    """Stands for the builder, and notes each operation with its operands. Types and constants are made at once."""

    def __init__(self, inputs: int):
        self.inputs, self.steps = inputs, []

    def __getattr__(self, name: str):
        member = getattr(interpreter.interpreter_builder, name)

        def note(*operands):
            slots = [(place, x.index) for place, x in enumerate(operands) if type(x) is Slot]
            if not slots and name in ("create_splat", "create_make_range"):
                return member(*operands)
            self.steps.append((name, operands, slots))
            return Slot(self.inputs + len(self.steps) - 1)

        return note if name.startswith("create_") else member


def constant_key(x: object) -> object:
    if type(x) is tl.tensor:
        raise TypeError("a tensor inside another argument has no slot")
    if type(x) is tl.constexpr:
        return tl.constexpr, constant_key(x.value)
    return (type(x), *map(constant_key, x)) if isinstance(x, tuple | list | tl.tuple) else (repr(x),)


def replay_builtins() -> None:
    """A builtin spends most of its time checking, promoting and broadcasting types, and then calls the builder.

    It is the compiler's own front end, which sees no values. So the builder's calls are recorded once for given types
    and constants, and replayed from then on. What can't be recorded, errors included, runs as it is each time.
    """
    semantic = interpreter.interpreter_semantic

    def record(builtin, arguments, names):
        slotted = [tl.tensor(Slot(i), x.type) if type(x) is tl.tensor else x for i, x in enumerate(arguments)]
        positional = len(arguments) - len(names)
        recording = Record(len(arguments))
        builder, semantic.builder = semantic.builder, recording
        try:
            options = dict(zip(names, slotted[positional:], strict=True))
            result = builtin(*slotted[:positional], **options, _semantic=semantic)
        except Exception:
            return None
        finally:
            semantic.builder = builder
        return (recording.steps, result.handle, result.type) if type(result) is tl.tensor else None

    @functools.cache
    def replaying(builtin):
        records = {}

        def call(*positional, _semantic=None, **options):
            arguments = (*positional, *options.values())
            try:
                key = (*[x.type.name if type(x) is tl.tensor else constant_key(x) for x in arguments], *options)
            except TypeError:
                return builtin(*positional, **options, _semantic=semantic)
            if key not in records:
                records[key] = record(builtin, arguments, options)
            if (known := records[key]) is None:
                return builtin(*positional, **options, _semantic=semantic)
            steps, result, result_type = known
            handles = [x.handle if type(x) is tl.tensor else None for x in arguments]
            for name, operands, slots in steps:
                operands = list(operands)
                for place, index in slots:
                    operands[place] = handles[index]
                handles.append(getattr(semantic.builder, name)(*operands))
            return tl.tensor(handles[result.index] if type(result) is Slot else result, result_type)

        return call

    interpreter._patch_attr = lambda owner, name, builtin, _, scope: scope.set_attr(owner, name, replaying(builtin))


def apply() -> None:
    patch_arithmetic()
    patch_language_once_a_launch()
    remember_types()
    replay_builtins()
    # Integer arithmetic is repeated in int64 to feed an assertion, which only a debug build makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
