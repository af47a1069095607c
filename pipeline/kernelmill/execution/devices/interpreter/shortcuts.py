"""Spares the interpreter work that changes no result: most of its time goes into describing types, not into NumPy.

A type's name says all about it, so Triton works out each answer once, and it is remembered under the names.
"""

import dataclasses
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from kernelmill.execution.devices.patching import Hook, around


def install() -> None:
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # it works out whether each integer operation overflows, and then asserts nothing
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _skip_needless_checks()
    _remember_types()
    _remember_broadcasts()
    _remember_new_axes()
    _remember_operands_that_need_no_cast()


def _skip_needless_checks() -> None:
    """Both come with every operation, so even the cost of `around` would show."""
    unwrap, bare = tl.core._unwrap_if_constexpr, {tl.tensor, int, bool, str, type(None)}
    tl.core._unwrap_if_constexpr = lambda value: value if type(value) in bare else unwrap(value)

    def hold(handle: Any, data: Any, dtype: Any) -> None:
        """The interpreter checks here that its own result is no wider than its type."""
        handle.data, handle.dtype, handle.attr = data, dtype, {}

    interpreter.TensorHandle.__init__ = hold


def _remember_types() -> None:
    numpy_types: dict[str, Any] = {}
    block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
    retyped: dict[tuple[str, str], Any] = {}
    tensors: dict[str, dict[str, Any]] = {}

    @around(interpreter, "_get_np_dtype")
    def _numpy_type(original: Hook, dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = original(dtype)
        return numpy_types[dtype.name]

    @around(tl.block_type, "__init__")
    def _block_type(original: Hook, block: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *[repr(getattr(size, "value", size)) for size in shape])
        if key not in block_types:
            original(block, element_ty, shape)
            block_types[key] = dict(vars(block))
        vars(block).update(block_types[key])

    @around(tl.block_type, "with_element_ty")
    def _retyped(original: Hook, block: Any, scalar_ty: Any) -> Any:
        if (key := (block.name, scalar_ty.name)) not in retyped:
            retyped[key] = original(block, scalar_ty)
        return retyped[key]

    @around(tl.tensor, "__init__")
    def _tensor(original: Hook, tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            original(tensor, None, type)
            tensors[type.name] = dict(vars(tensor))
        tensor.__dict__ = {**tensors[type.name], "handle": handle}


def _remember_broadcasts() -> None:
    builder = interpreter.interpreter_builder
    outcomes: dict[tuple[str, str], tuple[Any, Any, Any]] = {}

    def stretched(tensor: Any, type: Any, block: Any) -> Any:
        if tensor.type.name == type.name:
            return tensor
        if tensor.type.is_block():
            return tl.tensor(builder.create_broadcast(tensor.handle, block.shape), type)
        return tl.tensor(builder.create_splat(block, tensor.handle), type)

    @around(interpreter.interpreter_semantic, "broadcast_impl_value")
    def _broadcast(original: Hook, lhs: Any, rhs: Any) -> Any:
        if (key := (lhs.type.name, rhs.type.name)) in outcomes:
            left, right, block = outcomes[key]
            return stretched(lhs, left, block), stretched(rhs, right, block)
        lhs, rhs = original(lhs, rhs)
        outcomes[key] = lhs.type, rhs.type, SimpleNamespace(shape=tuple(map(int, lhs.shape)))  # NumPy is slow on others
        return lhs, rhs


def _remember_new_axes() -> None:
    block_types: dict[tuple[str, int], Any] = {}

    @around(interpreter.interpreter_semantic, "expand_dims")
    def _expand(original: Hook, input: Any, axis: int) -> Any:
        if (key := (input.type.name, int(axis))) in block_types:
            data = input.handle.data[(*[slice(None)] * key[1], None)]
            return tl.tensor(interpreter.TensorHandle(data, input.handle.dtype.scalar), block_types[key])
        result = original(input, axis)
        if input.type.is_block() and axis >= 0:
            block_types[key] = result.type
        return result


def _remember_operands_that_need_no_cast() -> None:
    semantic = interpreter.interpreter_semantic
    matching: set[tuple[Any, ...]] = set()

    @around(semantic, "binary_op_type_checking_impl")
    def _operands(original: Hook, lhs: Any, rhs: Any, *rules: bool, **named_rules: bool) -> Any:
        if not (isinstance(lhs, tl.tensor) and isinstance(rhs, tl.tensor)):
            return original(lhs, rhs, *rules, **named_rules)
        if (key := (lhs.dtype.name, rhs.dtype.name, *rules, *named_rules.items())) in matching:
            return semantic.broadcast_impl_value(lhs, rhs)
        left, right = original(lhs, rhs, *rules, **named_rules)
        if (left.dtype.name, right.dtype.name) == key[:2]:
            matching.add(key)
        return left, right
