"""Finds out whether autocast does no more to a function than to cast its inputs. Then a kernel can serve the call."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernelmill.export.runtime.arguments import example_of, is_float

Reference = Callable[[Sequence[Any]], Any]
Dtypes = list[torch.dtype | None]  # by argument
Effect = Literal["none", "widens", "other"]  # "widens": it moves steps and the result to float32

_WIDENED = {"exp", "expm1", "layer_norm", "log", "log1p", "pow", "reciprocal", "rsqrt", "softmax", "softplus", "sum"}


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if it is off."""
    kind = device.type
    # The compiler of torch 2.11 cannot trace the question.
    is_available = kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if is_available and torch.is_autocast_enabled(kind) else None


class Autocast:
    """`following` are the places of the tensors that share the call's dtype."""

    def __init__(self, reference: Reference, following: Sequence[int]) -> None:
        self._reference, self._following = reference, following
        self._known: dict[Any, Dtypes | None] = {}

    def cast(self, values: Sequence[Any], device: torch.device) -> list[Any] | None:
        """The arguments on which the reference, with autocast off, computes the same. None if there are none."""
        traits = [
            (v.dtype, v.ndim) if isinstance(v, torch.Tensor) else type(v) if isinstance(v, float) else repr(v)
            for v in values
        ]
        if (key := (autocast_dtype(device), device.type, *traits)) not in self._known:
            self._known[key] = self._find(values, device)
        if (dtypes := self._known[key]) is None:
            return None
        return [value.to(dtype) if dtype else value for value, dtype in zip(values, dtypes, strict=True)]

    def _find(self, values: Sequence[Any], device: torch.device) -> Dtypes | None:
        own = [value.dtype if isinstance(value, torch.Tensor) else None for value in values]
        with contextlib.suppress(Exception):  # it may need values
            wanted = self._steps(values, own)
            for common in None, autocast_dtype(device), torch.float32:
                dtypes = [
                    dtype and common if common and at in self._following else dtype for at, dtype in enumerate(own)
                ]
                with torch.autocast(device.type, enabled=False), contextlib.suppress(RuntimeError):
                    if self._steps(values, dtypes) == wanted:
                        return dtypes
        return None

    def _steps(self, values: Sequence[Any], dtypes: Dtypes) -> list[Any]:
        with _disable_current_modes(), FakeTensorMode(), torch.no_grad():
            blanks = [
                torch.empty(list(map(example_of, value.shape)), dtype=dtype, device=value.device)
                if dtype
                else example_of(value)
                for value, dtype in zip(values, dtypes, strict=True)
            ]
            with _Steps() as seen:
                result = self._reference(blanks)
        return [*seen.steps, _dtypes_in(result)]


def effect_on(function: Callable[..., Any], inputs: Sequence[torch.Tensor], kind: str) -> Effect:
    """What autocast on that kind of device would do to a call on these, which are on the CPU and in 16 bits."""
    with contextlib.suppress(Exception), torch.inference_mode(), _Widening(f"Autocast{kind.upper()}") as seen:
        result = function(*inputs)
        if not seen.cast:
            return "none"
        return "widens" if seen.cast <= _WIDENED and result.dtype == torch.float32 else "other"
    return "other"


class _Widening(TorchDispatchMode):
    """Runs in float32 each operator that has a rule under that dispatch key."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self._key, self.cast = key, set[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), self._key):
            if {torch.float16, torch.bfloat16} & set(_dtypes_in(args)):
                self.cast.add(func.overloadpacket.__name__)
                args = [arg.float() if is_float(arg) else arg for arg in args]
        else:
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return func(*args, **(kwargs or {}))


class _Steps(TorchDispatchMode):
    """Notes the operators that compute, with their dtypes."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func.namespace == "prim" or func is torch.ops.aten._to_copy.default):
            self.steps.append((func, _dtypes_in((args, kwargs, result))))
        return result


def _dtypes_in(values: Any) -> list[torch.dtype]:
    return [leaf.dtype for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
