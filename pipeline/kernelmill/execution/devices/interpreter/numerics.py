"""Makes the interpreter's arithmetic that of a GPU.

The interpreter keeps bfloat16 and float8 as unsigned integers and computes on those, truncates where a GPU
rounds, and ignores TF32. Here narrow floats are widened for each operation, and its result is rounded once.
Products of float8 tiles are summed with as few bits as on Hopper's tensor cores.
"""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kernelmill.execution.devices.patching import Hook, around

_NARROW: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
_TF32_BITS = np.uint32(0xFFFFE000)
_EXPONENT_BITS = np.uint32(0x7F800000)
_FP8_SUM_BITS, _FP8_SUM_STEPS = np.uint32(0xFFFFFC00), 2**13  # 13 bits after the point
_FP8_ROWS, _FP8_TERMS = 64, 32  # of one instruction; Triton widens smaller tiles to float16
_NEVER = 2**30  # the max_num_imprecise_acc that the compiler assumes on sm_90


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NARROW and value.data.dtype.kind == "u"


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    return TensorHandle(value.data.view(_NARROW[value.dtype.scalar.name]).astype(np.float32), tl.float32)


def _rounded(data: Any, dtype: Any, *, toward_zero: bool = False) -> Any:
    storage = interpreter._get_np_dtype(dtype)
    target = _NARROW.get(dtype.name, storage)
    if dtype.is_fp8():  # a GPU saturates these
        largest = float(ml_dtypes.finfo(target).max)
        data = np.clip(data, -largest, largest)
    result = np.asarray(data).astype(target)
    if toward_zero:
        overshot = np.abs(result.astype(np.float64)) > np.abs(data)
        result = np.where(overshot, np.nextafter(result, np.zeros_like(result)), result)
    return TensorHandle(result.view(storage), dtype)


def _power_of_two(values: Any, least: float = 0.0) -> Any:
    """What each value's exponent stands for; 0 for a zero. Subnormal numbers have the exponent of `least`."""
    return np.where(values == 0, 0, np.maximum((values.view(np.uint32) & _EXPONENT_BITS).view(np.float32), least))


def fp8_dot(a: Any, b: Any, total: Any, imprecise_terms: int) -> Any:
    """total + a @ b for arrays of float8, as Hopper computes it according to github.com/microsoft/MMA-Sim.

    An instruction aligns 32 products and the running sum to the largest exponent among them, cuts each off after 13
    bits, and cuts their sum off likewise. If `imprecise_terms` is no more than a tile has, the running sum starts from
    zero after that many, and is added to the total in float32.
    """
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    power_a = _power_of_two(wide_a, float(ml_dtypes.finfo(a.dtype).tiny))
    power_b = _power_of_two(wide_b, float(ml_dtypes.finfo(b.dtype).tiny))

    def continued(running: Any, first: int, last: int) -> Any:
        for start in range(first, min(last, len(b)), _FP8_TERMS):
            part = slice(start, start + _FP8_TERMS)
            largest = np.maximum((power_a.T[part, :, None] * power_b[part, None]).max(0), _power_of_two(running))
            step = np.where((largest > 0) & np.isfinite(largest), largest / _FP8_SUM_STEPS, 1)
            terms = wide_a.T[part, :, None] * wide_b[part, None] / step
            running = (np.trunc(terms, out=terms).sum(0) + np.trunc(running / step)) * step
            running = (running.view(np.uint32) & _FP8_SUM_BITS).view(np.float32)
        return running

    if imprecise_terms > len(b):
        return continued(total, 0, len(b))
    parts = (continued(np.zeros_like(total), at, at + imprecise_terms) for at in range(0, len(b), imprecise_terms))
    return sum(parts, total)


def _is_for_fp8_cores(a: Any, total: Any, imprecise_terms: int) -> bool:
    if not (a.dtype.scalar.is_fp8() and total.dtype == np.float32 and total.ndim == 2):
        return False
    return len(total) >= _FP8_ROWS and min(a.data.shape[1], imprecise_terms) >= _FP8_TERMS


def _skip_nans() -> None:
    """A GPU's maximum and minimum do, unless told otherwise. The interpreter may pass a NaN on, or raise."""
    InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)

    @around(InterpreterBuilder, "create_clampf")
    def _clamp(_: Hook, builder: Any, x: Any, low: Any, high: Any, propagate_nans: Any) -> Any:
        larger, smaller = (np.maximum, np.minimum) if propagate_nans.name == "ALL" else (np.fmax, np.fmin)
        return builder.binary_op(builder.binary_op(x, low, larger), high, smaller)

    @around(interpreter.ReduceOps, "min_max")
    def _extreme(original: Hook, reduction: Any, given: Any, val_reduce_op: Hook, idx_reduce_op: Any = None) -> Any:
        extreme = np.fmax.reduce if "max" in val_reduce_op.__name__ else np.fmin.reduce

        def first(values: Any, axis: int | None, keepdims: bool) -> Any:
            return np.argmax(values == extreme(values, axis=axis, keepdims=True), axis=axis, keepdims=keepdims)

        return original(reduction, given, extreme, idx_reduce_op and first)


def install() -> None:
    np.seterr(all="ignore")
    _skip_nans()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, max_num_imprecise_acc_default=_NEVER)
    InterpreterBuilder.get_bf16 = lambda _, value: _rounded(np.array([value], np.float32), tl.bfloat16)

    @around(InterpreterBuilder, "cast_impl", "create_fp_to_fp")
    def _cast(_: Hook, __: Any, source: Any, target: Any, rounding: Any = None) -> Any:
        toward_zero = rounding is not None and rounding.name == "RTZ"
        values = _widened(source).data
        if target.scalar.is_int() and values.dtype.kind == "f":
            values = np.where(np.isnan(values), 0, values)
        return _rounded(values, target.scalar, toward_zero=toward_zero)

    @around(InterpreterBuilder, "binary_op", "unary_op", "ternary_op", "create_fma")
    def _elementwise(original: Hook, builder: Any, *operands: Any) -> Any:
        narrow = [operand for operand in operands if _is_narrow(operand)]
        if not narrow:
            return original(builder, *operands)
        result = original(builder, *map(_widened, operands))
        return result if result.data.dtype == bool else _rounded(result.data, narrow[0].dtype.scalar)

    @around(InterpreterBuilder, "create_dot")
    def _dot(_: Hook, __: Any, a: Any, b: Any, accumulator: Any, precision: Any, imprecise_terms: int) -> Any:
        total = accumulator.data
        factors = [_widened(factor).data for factor in (a, b)]
        if a.dtype.scalar.is_fp32() and precision.name == "TF32":
            factors = [(factor.view(np.uint32) & _TF32_BITS).view(np.float32) for factor in factors]
        wide = np.promote_types(total.dtype, np.float32) if total.dtype.kind == "f" else total.dtype
        result = np.matmul(*(factor.astype(wide, copy=False) for factor in factors)) + total
        if _is_for_fp8_cores(a, total, imprecise_terms):
            rows, columns = factors[0].any(1), factors[1].any(0)  # most of a small case's tile is padding
            left, right = (factor.data.view(_NARROW[factor.dtype.scalar.name]) for factor in (a, b))
            used = np.ix_(rows, columns)
            result[used] = fp8_dot(left[rows], right[:, columns], total[used], imprecise_terms)
        return TensorHandle(result.astype(total.dtype), accumulator.dtype.scalar)

    @around(interpreter.ReduceScanOpInterface, "apply")
    def _reduce(original: Hook, operation: Any, given: Any) -> Any:
        if not isinstance(given, tuple) or not any(_is_narrow(tensor.handle) for tensor in given):
            return original(operation, given)
        results = original(operation, tuple(t.to(tl.float32) if _is_narrow(t.handle) else t for t in given))
        return tuple(r.to(t.dtype) if _is_narrow(t.handle) else r for r, t in zip(results, given, strict=False))

    @around(InterpreterBuilder, "create_atomic_rmw")
    def _atomic(original: Hook, builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        if not (_is_narrow(value) and operation.name == "FADD"):
            return original(builder, operation, pointers, value, mask, *rest)
        places, terms, active = np.broadcast_arrays(pointers.data, _widened(value).data, mask.data)
        before, on = np.zeros(places.shape, value.data.dtype), np.ones(1, bool)
        for at in zip(*np.nonzero(active), strict=True):  # one at a time: lanes may share an address
            place = np.array([places[at]])
            old = interpreter._interpreter.load(place, on, np.zeros(1, before.dtype), before.dtype)
            total = _widened(TensorHandle(old, value.dtype.scalar)).data + terms[at]
            interpreter._interpreter.store(place, _rounded(total, value.dtype.scalar).data, on)
            before[at] = old[0]
        return TensorHandle(before, value.dtype.scalar)
