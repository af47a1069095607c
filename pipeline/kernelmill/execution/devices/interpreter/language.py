"""Makes the interpreter accept what Triton's compiler accepts: runtime loops, typed arguments, grids, libdevice.

Gluon it cannot run, and says so.
"""

import ast
import inspect
import math
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, _normalize_ty

from kernelmill.execution.devices.patching import Hook, around

_SAME_IN_NUMPY = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor fmax fmin fmod hypot "
    "isinf isnan log log10 log1p log2 pow rint signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Hook] = {name: getattr(np, name) for name in _SAME_IN_NUMPY.split()} | {
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "exp10": lambda x: 10.0**x,
    "fma": lambda x, y, z: x * y + z,
    "isfinited": np.isfinite,
    "finitef": np.isfinite,
    "nearbyint": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    "div_rn": operator.truediv,
    "fast_dividef": operator.truediv,
    **{
        f"fast_{name}f": getattr(np, name)
        for name in ("cos", "exp", "log", "log2", "log10", "pow", "sin", "tan", "tanh")
    },
}
_OPERATORS = "add eq floordiv ge gt le lshift lt mod mul ne rshift sub truediv"  # masks.py has &, | and ^
_ANNOTATIONS = {"i64": tl.int64, "u32": tl.uint32, "u64": tl.uint64, "fp32": tl.float32, "fp64": tl.float64}


def install() -> None:
    _patch_language_once_per_launch()
    _read_launches_as_compiled()
    _let_assertions_rule_out_configs()
    _make_scalars_tensors()
    _give_constants_a_value()
    _let_constants_come_first()
    _reduce_by_halves()
    _refuse_gluon()
    for module in libdevice, cuda_libdevice:
        for name, member in list(vars(module).items()):
            if callable(member) and not name.startswith("_"):
                setattr(module, name, _library_function(name))


def root_of(error: BaseException) -> BaseException:
    """The interpreter wraps an error once for each function that it passes through."""
    while error.__cause__:
        error = error.__cause__
    return error


def _patch_language_once_per_launch() -> None:
    """The interpreter patches all of triton.language at each call of tl.sum and its like, which is most of its time."""
    patched: set[int] = set()

    @around(interpreter.GridExecutor, "__call__")
    def _launch(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return original(*args, **kwargs)

    @around(interpreter, "_patch_lang")
    def _patch(original: Hook, function: Any) -> Any:
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return original(function)


def _read_launches_as_compiled() -> None:
    """A grid may be a list, its function gets the launcher's own values, and `n: tl.int64` makes n that wide."""

    @around(interpreter.GridExecutor, "__call__")
    def _launch(original: Hook, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = {name: value for name, value in kwargs.items() if name in launch.arg_names}
        given = inspect.getcallargs(launch.fn, *args, **named)
        launch.grid = tuple(map(operator.index, launch.grid(given) if callable(launch.grid) else launch.grid))
        for name, annotation in inspect.get_annotations(launch.fn).items():
            if (dtype := _ANNOTATIONS.get(_normalize_ty(annotation))) and isinstance(given.get(name), int | float):
                given[name] = _scalar(given[name], dtype)
        positional = [given.pop(name) for name in launch.arg_names[: len(args)]]
        return original(launch, *positional, **given)


def _let_assertions_rule_out_configs() -> None:
    """triton.autotune skips a config that fails a tl.static_assert, but knows only the compiler's error for that."""

    def static_assert(cond: Any, msg: str = "") -> None:
        if not cond:
            raise CompileTimeAssertionFailure("", None, msg)

    @around(interpreter, "_patch_lang_core")
    def _patch(original: Hook, language: Any, scope: Any) -> None:
        original(language, scope)
        scope.set_attr(language, "static_assert", static_assert)

    @around(interpreter.GridExecutor, "__call__")
    def _launch(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except interpreter.InterpreterError as error:
            if isinstance(root := root_of(error), CompileTimeAssertionFailure):
                raise root from None
            raise


def _make_scalars_tensors() -> None:
    """In compiled code a loop's counter and a float argument are tensors, with `.to` and 32-bit arithmetic."""

    @around(interpreter, "_patch_lang_tensor")
    def _index(original: Hook, tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with NumPy 2.4

    @around(interpreter, "_implicit_cvt")
    def _argument(original: Hook, value: Any) -> Any:
        return _scalar(value, tl.float32) if isinstance(value, float) else original(value)

    def counters(steps: Iterable[int], *bounds: Any) -> Iterator[Any]:
        wide = any(isinstance(bound, tl.tensor) and bound.dtype.primitive_bitwidth == 64 for bound in bounds)
        return (_scalar(step, tl.int64 if wide else tl.int32) for step in steps)

    def visit_loop(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        transformer.generic_visit(loop)
        match loop.iter:
            case ast.Call(ast.Name("range") | ast.Attribute(_, "range"), bounds, keywords):
                loop.iter = ast.Call(ast.Name("_counted", ast.Load()), [loop.iter.func, *bounds], keywords)
        return loop

    # The interpreter lends its own globals to each kernel.
    interpreter._counted = lambda make, *bounds, **options: counters(make(*bounds, **options), *bounds)
    interpreter.ASTTransformer.visit_For = visit_loop


def _let_constants_come_first() -> None:
    """`CONSTANT * x` is a tensor in compiled code. The interpreter would make it a constexpr, which `store` refuses."""

    def unwrapped(original: Hook, constant: Any, other: Any) -> Any:
        result = original(constant, other)
        return result.value if isinstance(other, tl.tensor) and isinstance(result, tl.constexpr) else result

    for name in _OPERATORS.split():
        around(tl.constexpr, f"__{name}__")(unwrapped)


def _give_constants_a_value() -> None:
    """In compiled code a constexpr argument has `.value`. The interpreter passes the bare value."""

    class Reads(ast.NodeTransformer):
        def visit_Attribute(self, read: ast.Attribute) -> ast.AST:
            self.generic_visit(read)
            if read.attr == "value" and isinstance(read.ctx, ast.Load):
                return ast.copy_location(ast.Call(ast.Name("_value_of", ast.Load()), [read.value], []), read)
            return read

    @around(interpreter.FunctionRewriter, "_transform_ast")
    def _rewrite(original: Hook, /, *args: Any) -> Any:
        return ast.fix_missing_locations(Reads().visit(original(*args)))

    def value_of(given: Any) -> Any:
        return given.value if isinstance(given, tl.tensor) else getattr(given, "value", given)

    interpreter._value_of = value_of


def _scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _reduce_by_halves() -> None:
    """A custom tl.reduce goes element by element, which is slow, and sums less exactly than a GPU's tree."""

    @around(interpreter.ReduceOps, "generic_reduce")
    def _tree(original: Hook, reduction: Any, given: Any) -> Any:
        if re.search(r"\b(if|while)\b", inspect.getsource(reduction.combine_fn.fn)):  # it needs scalars
            return original(reduction, given)
        tensors, axis = reduction.unravel(given, reduction.axis)
        while (size := tensors[0].handle.data.shape[axis]) > 1:
            sides = [
                reduction.to_tensor(tensor.handle.data.take(np.arange(first, size, 2), axis), tensor.dtype)
                for first in (0, 1)
                for tensor in tensors
            ]
            combined = reduction.combine_fn.rewrite()(*sides)
            tensors = combined if isinstance(combined, tuple) else (combined,)
        shape = given[0].handle.data.shape
        reduced = range(len(shape)) if reduction.axis is None else [reduction.axis % len(shape)]
        kept = [1 if at in reduced else n for at, n in enumerate(shape) if reduction.keep_dims or at not in reduced]
        return [reduction.to_tensor(t.handle.data.reshape(kept), g.dtype) for t, g in zip(tensors, given, strict=True)]


def _refuse_gluon() -> None:
    """gluon.jit ignores TRITON_INTERPRET, so its launch would go to the compiler, with half the language replaced."""

    @around(JITFunction, "run")
    def _launch(original: Hook, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kernel.is_gluon():
            name = kernel.__name__
            raise NotImplementedError(f"`{name}` is a Gluon kernel, and Gluon is not supported in interpreter mode")
        return original(kernel, *args, **kwargs)


def _library_function(name: str) -> Hook:
    def function(*operands: Any) -> Any:
        if name not in _LIBDEVICE:
            raise NotImplementedError(f"libdevice.{name} is not supported in interpreter mode")
        tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        dtype = tensors[0].dtype
        if dtype.is_floating() and not (dtype.is_fp32() or dtype.is_fp64()):
            raise TypeError(f"libdevice.{name} takes float32 or float64, not {dtype}")
        result = _LIBDEVICE[name](*(tensor.handle.data.astype(np.float64) for tensor in tensors))
        dtype = tl.int1 if result.dtype == bool else dtype
        handle = interpreter.TensorHandle(result.astype(interpreter._get_np_dtype(dtype)), dtype)
        is_block = any(tensor.type.is_block() for tensor in tensors)
        return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return function
