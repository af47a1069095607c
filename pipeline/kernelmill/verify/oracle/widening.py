"""Runs a reference in float64, while its tensors go on showing the dtypes that they have in the case.

So the reference takes the branches and the constants that it always does, and at each step it is known where torch
would round. A cast to an integer or to float8 is carried out, since it is what such an op computes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelmill.verify.oracle.contractions import Chains, SpeltOut
from kernelmill.verify.oracle.decisions import Decisions
from kernelmill.verify.oracle.disturbance import Disturbance
from kernelmill.verify.oracle.guards import guard
from kernelmill.verify.oracle.operators import Call, map_leaves, tensors_in

_EXACT_ON_INTEGERS = {"add", "mul", "rsub", "sub"}
_MAY_WRAP = _EXACT_ON_INTEGERS | {"abs", "addmm", "bmm", "cumprod", "cumsum", "mm", "neg", "pow", "prod", "sum"}
_NAN_TESTS = {"isinf", "isnan", "isneginf", "isposinf"}
_TO_INTEGERS = _NAN_TESTS | {
    "all", "any", "bucketize", "count_nonzero", "isin", "logical_and", "logical_not", "logical_or", "logical_xor",
    "nonzero", "searchsorted", "signbit",
}  # fmt: skip
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NAN_WINS = {"argmax", "argmin", "max", "min"}  # as torch documents


class NeedsMemory(TypeError):
    """The reference hands a tensor to code outside torch, which would misread it."""


class Wide(torch.Tensor):
    """Shows a narrower dtype, and holds float64."""

    held: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, held: torch.Tensor, dtype: torch.dtype) -> "Wide":
        place: dict[str, Any] = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        wide = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=dtype, device=held.device, **place)
        wide.held = held
        return wide

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For a table that the reference has cached, and uses again in a plain run."""
        call = Call(func, list(args), kwargs or {})
        return call.with_tensors(lambda given: given.held.to(given.dtype) if isinstance(given, Wide) else given)()

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"{self.dtype}{list(self.shape)}"

    def tolist(self) -> Any:
        with no_dispatch():
            return self.held.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with no_dispatch():
            return self.held.numpy(force=True)

    def data_ptr(self) -> int:
        if self.dtype != torch.float64:
            raise NeedsMemory(f"it reads the address of a {self.dtype} tensor")
        return self.held.data_ptr()


@dataclass
class Facts:
    """What a run has shown."""

    has_matmuls: bool = False
    sums: int = 0  # how many it makes, matmuls included
    rounds: bool = False  # it goes on with a value that torch has rounded to 16 bits
    may_round: bool = False  # a kernel on 16 bits would round one: for a matmul, or to save it
    overflows: bool = False  # a cast to an integer or a float8 does, or a running product
    wraps: bool = False  # its integer arithmetic overflows
    decides_on_nan: bool = False  # an integer comes from a NaN, in a way that torch does not document
    regrouped: set[int] = field(default_factory=set)  # the numbers of the first matmuls of `Chains`
    row_sums: list[torch.Tensor] = field(default_factory=list)  # of weights times slopes, in each softmax's gradient


class Widening(TorchDispatchMode):
    """One run. A tensor is `computed` once arithmetic has touched its storage; any other is exact in every dtype."""

    def __init__(self, disturbance: Disturbance | None = None, decisions: Decisions | None = None) -> None:
        super().__init__()
        self.disturbance, self.decisions = disturbance or Disturbance(), decisions or Decisions()
        self.facts = Facts()
        self._constants: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._is_in_steps = False
        self._spelt_out, self._chains = SpeltOut(), Chains(self.facts.regrouped)

    def widened(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An input, as the reference is to get it."""
        dtype = dtype or tensor.dtype
        return Wide(tensor.to(torch.float64, copy=True), dtype) if _is_widened(dtype) else tensor

    def held(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Wide):
            return tensor.held
        if not _is_widened(tensor.dtype):
            return tensor
        if id(tensor) not in self._constants:  # such as a weight that the reference holds
            self._constants[id(tensor)] = tensor, tensor.detach().to(torch.float64, copy=True)
        return self._constants[id(tensor)][1]

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """A kernel may keep in 16 bits whatever it has computed and saves for its backward pass."""

        def unpack(saved: torch.Tensor) -> torch.Tensor:
            if not (isinstance(saved, Wide) and saved.itemsize > 2 and _is_computed(saved.held)):
                return saved
            self.facts.may_round = True
            with no_dispatch():
                _mark_computed(rounded := self.disturbance.saved(saved.held))
            return saved if rounded is saved.held else Wide(rounded, saved.dtype)

        self.disturbance.has_backward = True
        return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._efficientzerotensor.default:  # the gradient of sgn: it has no memory to read
            func = torch.ops.aten.zeros.default
        call = Call(func, list(args), dict(kwargs or {}))
        is_composite = self._is_in_steps and func.has_kernel_for_dispatch_key(_COMPOSITE)  # autograd has not split it
        if steps := call.steps or (func.decompose if is_composite else None):
            outer, self._is_in_steps = self._is_in_steps, True
            try:
                with self:
                    result = steps(*call.args, **call.kwargs)
            finally:
                self._is_in_steps = outer
            if call.name == "_softmax_backward_data" and _is_computed(slopes := self.held(call.args[0])):
                weights, dim = self.held(call.args[1]), call.args[2]
                if not self.disturbance.gain:  # runs with roundings have no use for them
                    self.facts.row_sums.append((slopes * weights).sum(dim, keepdim=True))
                error = self.disturbance.error_of_row_sums(slopes, weights, dim)
                self.held(result).sub_(weights * (error + self.disturbance.stale_part_of(self.facts.row_sums)))
            return result
        if call.name == "copy" and call.args[0].dtype != call.args[1].dtype:
            cast = {"dtype": call.args[0].dtype}
            call.args[1] = self.__torch_dispatch__(torch.ops.aten._to_copy.default, types, call.args[1:2], cast)
        if factors := self._spelt_out.factors_of(call):
            call.args[0] = self._as_in_a_matmul(call.args[0], factors)
        dtype, written = _dtype_of(call), call.written()
        result = self._run(call, dtype, written)
        self._chains.note(call, map(self.held, call.tensors()), result)
        given = {id(self.held(tensor)): tensor for tensor in written}
        self._spelt_out.note(call, shown := map_leaves(lambda value: self._shown(value, dtype, given), result))
        return shown

    def _as_in_a_matmul(self, product: torch.Tensor, factors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Made again, of factors that are rounded for the tensor cores."""
        if not all(isinstance(factor, Wide) for factor in factors):
            return product
        computed = [_is_computed(self.held(factor)) for factor in factors]
        self.facts.may_round |= any(computed)
        if not (any(computed) and self.disturbance.gain):
            return product
        left, right = (
            self.disturbance.operand(self.held(factor), factor.dtype, is_computed=own, is_matmul=True, is_exact=True)
            for factor, own in zip(factors, computed, strict=True)
        )
        _mark_computed(held := left * right)
        return Wide(held, product.dtype)

    def _run(self, call: Call, dtype: torch.dtype, written: list[torch.Tensor]) -> Any:
        role = call.role
        floats = [] if role == "make" else [t for t in call.tensors() if t.is_floating_point() or t.is_complex()]
        is_computed = any(_is_computed(self.held(tensor)) for tensor in floats)
        is_exact = role not in ("matmul", "sum", "arithmetic") or call.name in _TO_INTEGERS
        is_exact = is_exact or (not is_computed and self._is_on_integers(call, floats))

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            held = self.held(tensor)
            if not any(tensor is each for each in floats) or held.is_complex():
                return held
            if role in ("move", "scatter") and tensor.dtype == dtype:  # it is rounded when it is used
                return held
            if call.name == "view" and not _is_widened(tensor.dtype):
                return held
            used = self._used(call, held.double(), tensor.dtype, is_exact=is_exact)
            is_target = used is not held and any(tensor is each for each in written)
            return held.copy_(used) if is_target else used

        wide = _in_float64(call.with_tensors(operand))
        guard(wide)
        self.facts.sums += role in ("matmul", "sum")
        if not floats and role != "make":
            self.facts.wraps |= _wraps(wide)
        torch.set_default_dtype(torch.float64)
        try:
            if role == "cast":
                return self._cast(wide, call.args[0].dtype, dtype, is_computed=is_computed)
            if role == "select":
                self._note_nans(wide, is_computed=is_computed)
                result = self.decisions.select(wide, is_computed=is_computed)
            elif role == "scatter":
                result = self.decisions.scatter(wide)
            elif floats and (role == "round" or _is_quotient(call) or call.name in _TO_INTEGERS):
                return self._jump(wide, floats[0].dtype, is_computed=is_computed or _is_quotient(call))
            else:
                result = wide() if is_exact else self.disturbance.result_of(wide)
        finally:
            torch.set_default_dtype(torch.float32)
        if call.name == "cumprod" and floats:  # in float32 it would stay infinite, even if it shrinks again
            self.facts.overflows |= bool((result.abs() > torch.finfo(torch.float32).max).any())
        if is_computed and role == "move" and isinstance(result, tuple) and result[-1].dtype == torch.int64:
            self.decisions.jump(result[1])  # where a pooled or running maximum lies
        for tensor in tensors_in(result):
            may_not_fit = (role == "make" and "empty" not in call.name) or call.name in _EXACT_ON_INTEGERS
            if is_computed or not is_exact or (may_not_fit and not _fits(tensor, dtype)):
                _mark_computed(tensor)
        return result

    def _used(self, call: Call, held: torch.Tensor, dtype: torch.dtype, *, is_exact: bool) -> torch.Tensor:
        is_computed, is_matmul = _is_computed(held), call.role == "matmul"
        self.facts.has_matmuls |= is_matmul
        self.facts.rounds |= is_computed and dtype.itemsize == 2
        self.facts.may_round |= is_computed and is_matmul
        is_computed |= is_matmul and self._chains.count in self.disturbance.regrouped
        return self.disturbance.operand(held, dtype, is_computed=is_computed, is_matmul=is_matmul, is_exact=is_exact)

    def _is_on_integers(self, call: Call, floats: list[torch.Tensor]) -> bool:
        """As when a zero point is added to values that have been rounded."""
        scalars = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, float)]
        if call.name not in _EXACT_ON_INTEGERS or not all(value.is_integer() for value in scalars):
            return False
        return not any(tensor.is_complex() or bool(self.held(tensor).double().frac().any()) for tensor in floats)

    def _cast(self, call: Call, source: torch.dtype, dtype: torch.dtype, *, is_computed: bool) -> torch.Tensor:
        given = call.args[0]
        if call.name == "view":  # of its bits
            bits = (given.to(source) if _is_widened(source) else given).view(dtype)
            bits = self.decisions.jump(bits) if is_computed else bits
            return bits.double() if _is_widened(dtype) else bits
        result: torch.Tensor = call()
        if _is_widened(dtype) or dtype.is_complex:
            if is_computed or not _fits(result, dtype):
                _mark_computed(result)
                return result if is_computed else self.disturbance.rounded_once(result)
            return result
        if source.is_floating_point and dtype != torch.bool:
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            slack = limits.max * limits.eps / 4 if isinstance(limits, torch.finfo) else 1.0
            beyond = (given <= limits.min - slack) | (given >= limits.max + slack)
            self.facts.overflows |= bool((beyond if dtype.is_floating_point else beyond | given.isnan()).any())
        return self.decisions.jump(result) if is_computed else result

    def _jump(self, call: Call, dtype: torch.dtype, *, is_computed: bool) -> Any:
        """A threshold such as 0.1 is rounded to the operand's dtype by torch, and need not be by a kernel."""

        def rounded(value: Any) -> Any:
            return torch.tensor(value, dtype=dtype).item() if isinstance(value, float) else value

        self._note_nans(call, is_computed=is_computed)
        if any(isinstance(value, float) and abs(rounded(value) - value) > 0 for value in call.args):
            is_computed, call = True, call.with_each(rounded) if self.disturbance.rounds_scalars else call
        result = call()
        for tensor in call.written():
            if tensor.nbytes == tensor.untyped_storage().nbytes():
                tensor.untyped_storage().is_computed = False  # type: ignore[attr-defined]
        return map_leaves(self.decisions.jump, result) if is_computed and call.name not in _NAN_TESTS else result

    def _note_nans(self, call: Call, *, is_computed: bool) -> None:
        is_test = call.name in _NAN_TESTS or (call.name in ("eq", "ne") and call.args[0] is call.args[1])
        nans = 0 if is_test else sum(int(tensor.isnan().sum()) for tensor in call.tensors())
        is_documented = call.name in _NAN_WINS and (nans == 1 or not is_computed)
        self.facts.decides_on_nan |= bool(nans) and not is_documented

    def _shown(self, value: Any, dtype: torch.dtype, given: dict[int, torch.Tensor]) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if (own := given.get(id(value))) is not None:
            if isinstance(own, Wide) and (own.shape, own.stride()) != (value.shape, value.stride()):
                with no_dispatch():
                    own.data = Wide(value, own.dtype)
            return own
        if value.dtype != torch.float64 or value.layout != torch.strided:
            return value
        if dtype.is_floating_point and not _is_widened(dtype):
            return self.decisions.jump(value.to(dtype))
        return Wide(value, dtype if dtype.is_floating_point else torch.float32)


def _is_widened(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_computed(held: torch.Tensor) -> bool:
    return held.layout != torch.strided or getattr(held.untyped_storage(), "is_computed", False)


def _mark_computed(held: torch.Tensor) -> None:
    """On its storage, which its views share."""
    if held.layout == torch.strided and (held.dtype == torch.float64 or held.is_complex()):
        held.untyped_storage().is_computed = True  # type: ignore[attr-defined]


def _fits(held: torch.Tensor, dtype: torch.dtype) -> bool:
    if held.dtype != torch.float64:
        return True
    narrow = held.to(dtype)
    return not bool(((narrow != held) & ~narrow.isnan()).any())


def _is_quotient(call: Call) -> bool:
    """Whether it divides and rounds in one step."""
    return call.name == "floor_divide" or bool(call.get("rounding_mode") or call.get("decimals"))


def _dtype_of(call: Call) -> torch.dtype:
    """That of its floating results in a plain run, or the dtype that it asks for."""
    if named := [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, torch.dtype)]:
        return named[0]
    floats = [tensor for tensor in call.written() or call.tensors() if tensor.is_floating_point()]
    if call.role == "cast":
        return call.args[0].dtype  # type: ignore[no-any-return]
    if not floats or call.get("half_to_float"):
        return torch.float32
    if torch.Tag.pointwise not in call.func.tags and call.name not in ("cat", "stack"):
        return floats[0].dtype
    return functools.reduce(torch.promote_types, {tensor.dtype for tensor in [t for t in floats if t.ndim] or floats})


def _in_float64(call: Call) -> Call:
    if call.get("half_to_float"):
        call.args[2] = False
    if call.func._overloadname in ("dtype", "dtype_out") and call.role == "matmul":  # float64 has no such variant
        call = Call(call.func.overloadpacket.default, [a for a in call.args if not isinstance(a, torch.dtype)], {})

    def widened(value: Any) -> Any:
        return torch.float64 if isinstance(value, torch.dtype) and _is_widened(value) else value

    return call.with_each(widened)


def _wraps(call: Call) -> bool:
    given = call.tensors()
    if call.name not in _MAY_WRAP or any(tensor.dtype == torch.bool for tensor in given):
        return False
    dtype = call.get("dtype") or (torch.int64 if call.role == "sum" or "prod" in call.name else given[0].dtype)
    if torch.Tag.pointwise in call.func.tags and len(call.args) > 1:
        dtype = torch.result_type(*call.args[:2])
    if dtype.is_floating_point or dtype == torch.bool:
        return False
    exact = Call(call.func, call.args, {name: value for name, value in call.kwargs.items() if name != "dtype"})
    result, limits = exact.with_tensors(torch.Tensor.double)(), torch.iinfo(dtype)
    return bool(((result < limits.min) | (result >= limits.max + 1.0)).any())
