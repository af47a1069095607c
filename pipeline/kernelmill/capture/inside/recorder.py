"""Charges each ATen operator of a script to the op, the module or the function that it is part of.

A step of a backward pass is charged to whatever made its autograd node. Modules are recognised as `apply` does it, so
the workloads are those of the calls that an export will get.
"""

import contextlib
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kernelmill.capture.inside.costs import tensors_in
from kernelmill.capture.inside.functions import READERS, UNDER_AUTOCAST
from kernelmill.capture.inside.probing import is_lazy, is_tracing, unnoticed
from kernelmill.capture.inside.references import as_reference
from kernelmill.capture.inside.units import Unit, Units, described, numbered
from kernelmill.export.runtime.apply import recognise, undo
from kernelmill.export.runtime.autocast import autocast_dtype
from kernelmill.export.runtime.gated import Gated, fusable
from kernelmill.export.runtime.leaves import Leaf, Member, Ops
from kernelmill.export.runtime.loss import CausalLoss
from kernelmill.export.runtime.rotary import Rotary, operands, suits
from kernelmill.export.runtime.swap import Swap, any_swap_of


@dataclass
class _Frame:
    unit: Unit
    module: nn.Module | None = None
    found: Swap | str | None = None
    is_whole: bool = False  # all that it calls is part of it
    logits: torch.Tensor | None = None  # what a language model's head has given, until it is first used


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.is_paused = False


class _Recorder:
    def __init__(self, ops: Ops, units: Units) -> None:
        self._ops, self._units, self._thread = ops, units, _Thread()
        self._known: dict[Any, Swap | str] = {}
        self._found: WeakKeyDictionary[nn.Module, Swap | str] = WeakKeyDictionary()

    def call_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        node: Any = torch._C._current_autograd_node()
        frames = self._thread.frames
        if self._is_idle() or not (self._units and (frames or node)):
            return operator(*args, **kwargs)
        unit = frames[-1].unit if frames else node.metadata.get(self) or self._units.of("gradients' sums", "other", {})
        return unit.costs[node is not None].run(operator, args, kwargs)

    def call_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        frames = self._thread.frames
        if self._is_idle() or getattr(function, "__name__", "") in ("__get__", "backward", "grad"):
            return function(*args, **kwargs)
        if frames and frames[-1].logits is not None and any(each is frames[-1].logits for each in args):
            frames[-1].logits = None
            if not _is_running(frames[-1].module.loss_function):  # type: ignore[union-attr]
                frames[-1].unit.facts |= {"name": "a head whose logits change before the loss", "kind": "other"}
        if function in READERS and not (frames and frames[-1].is_whole):
            op, read = READERS[function]
            values = None
            with self._pausing(), contextlib.suppress(Exception):  # then torch will say what is wrong
                values = read(*args, **kwargs)
            if values:
                return self._whole(op, values, lambda: function(*args, **kwargs), is_swapped=False)
            if op == "attention":
                return self._whole(
                    "attention with a mask, dropout or scale", {}, lambda: function(*args, **kwargs), args
                )
        if frames or not self._units:  # what comes before the first module or op only makes the model
            return self._labelled(function(*args, **kwargs))
        with self._within(_Frame(self._units.of("outside any module", "other", {}))):
            return self._labelled(function(*args, **kwargs))

    def call_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        frames = self._thread.frames
        parent = frames[-1] if frames else None
        if self._is_idle() or (parent and parent.is_whole):
            return call(module, *args, **kwargs)
        found = self._recognised(module)

        def run() -> Any:
            return call(module, *args, **kwargs)

        if isinstance(found, Leaf) and len(args) == 1 and isinstance(args[0], torch.Tensor):
            return self._whole(found.op, _values_of(found, module, args[0]), run, casts=found.is_torchs)
        if parent and isinstance(parent.found, CausalLoss) and module is parent.module.get_output_embeddings():  # type: ignore[union-attr, operator]
            values = {"x": args[0], "weight": module.weight, "target": _targets_for(args[0]), "reduction": "mean"}
            parent.unit, parent.is_whole = self._op(parent.found.op, values), True
            parent.unit.count(values, None)
            parent.logits = run()
            return parent.logits
        if parent and isinstance(parent.found, Gated):
            return self._within_gated(parent, module, args, kwargs, run)
        return self._apart(module, args, kwargs, run)

    def begin_step(self, optimiser: torch.optim.Optimizer, *_: Any) -> None:
        self._thread.frames.append(_Frame(unit := self._units.of(f"{type(optimiser).__name__}'s step", "other", {})))
        unit.calls += 1

    def end_step(self, *_: Any) -> None:
        self._thread.frames.pop()

    def _is_idle(self) -> bool:
        return self._thread.is_paused or is_tracing()

    def _apart(self, module: nn.Module, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Its own steps are one unit, and its children and ops are others."""
        found, is_training = self._recognised(module), torch.is_grad_enabled() and kwargs.get("labels") is not None
        frame = _Frame(self._own_steps(module, args, kwargs), module, found)
        frame.found = None if isinstance(found, CausalLoss) and not is_training else found
        with self._within(frame), self._turning(frame):
            result = self._labelled(run())
        if frame.unit.facts["kind"] == "module":
            frame.unit.count((args, kwargs, list(module.parameters(recurse=False))), result)
        return result

    def _within_gated(self, parent: _Frame, child: nn.Module, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """The activation and the product are one op. The first two projections count for the op that can make them."""
        found = parent.found
        assert isinstance(found, Gated)
        gate, up, down = (getattr(parent.module, name) for name in found.projections)
        tail = getattr(parent.module, found.tail) if found.tail else None
        if child not in (gate, up, down, tail):
            with self._within(_Frame(parent.unit, is_whole=True)):
                return run()
        with self._pausing():
            given = fusable(args[0], gate, up) if child in (gate, up) else ()
            is_narrow = given and (autocast_dtype(given[0].device) or given[0].dtype).itemsize < 4
        if found.whole and is_narrow:
            values = dict(zip(self._ops[found.whole.op].parameters, given, strict=True))
            with self._within(_Frame(unit := self._op(found.whole.op, values), is_whole=True)):
                result = self._labelled(run())
            if child is gate:
                unit.count(values, result)
        else:
            result = self._apart(child, args, kwargs, run)
        if child is gate:
            values = dict.fromkeys(self._ops[found.op].parameters, result)
            parent.unit = self._op(found.op, values)
            parent.unit.count(values, result)
        return result

    def _recognised(self, module: nn.Module) -> Swap | str:
        if module not in self._found:
            if is_lazy(module):
                return ""
            undo(module, any_swap_of)  # the script may call `apply` already
            with self._pausing(), unnoticed():
                self._found[module] = recognise(module, self._ops, self._known)
        return self._found[module]

    def _whole(
        self, name: str, values: Mapping[str, Any], run: Callable[[], Any], given: Any = (), **options: bool
    ) -> Any:
        """Without `values`, it is no op of the library's, and takes `given`."""
        unit = self._op(name, values, **options) if values else self._units.of(name, "other", numbered(given))
        with self._within(_Frame(unit, is_whole=True)):
            result = self._labelled(run())
        unit.count(values or given, result)
        return result

    @contextlib.contextmanager
    def _turning(self, frame: _Frame) -> Iterator[None]:
        """The rotary function is a global of the module's file."""
        if not isinstance(found := frame.found, Rotary):
            yield
            return
        names = inspect.unwrap(type(frame.module).forward).__globals__  # type: ignore[union-attr]
        own = names[found.name]

        def turn(*args: Any, **kwargs: Any) -> Any:
            with self._pausing():
                values = operands(*args) if not kwargs and suits(args) else ()
            if not values:
                return own(*args, **kwargs)
            named = dict(zip(self._ops[found.op].parameters, values, strict=True))
            return self._whole(found.op, named, lambda: own(*args))

        names[found.name] = turn
        try:
            yield
        finally:
            names[found.name] = own

    def _op(self, name: str, values: Mapping[str, Any], *, casts: bool = True, is_swapped: bool = True) -> Unit:
        first = tensors_in(values)[:1]
        dtype = autocast_dtype(first[0].device) if first and casts and name in UNDER_AUTOCAST else None
        unit = self._units.of(name, "op", values, torch.float32 if dtype and UNDER_AUTOCAST[name] else dtype)
        unit.facts["is_swapped"] = is_swapped or unit.facts.get("is_swapped", False)
        return unit

    def _own_steps(self, module: nn.Module, args: Any, kwargs: Any) -> Unit:
        settings = [] if module._modules else [value for value in vars(module).values() if type(value) is float]
        unit = self._units.of(type(module).__name__, "module", numbered((args, kwargs)), apart=repr(settings))
        unit.facts.setdefault("has_children", bool(module._modules))
        if "reference" not in unit.facts and not is_lazy(module):
            with self._pausing(), unnoticed():
                unit.facts |= {"reference": None} | _as_op(module, args, kwargs)
        return unit

    def _labelled(self, result: Any) -> Any:
        if frames := self._thread.frames:
            with torch._C.DisableTorchFunction():
                nodes: list[Any] = [each.grad_fn for each in tensors_in(result)] if torch.is_grad_enabled() else []
            while nodes:
                if (node := nodes.pop()) and node.next_functions and self not in node.metadata:
                    node.metadata[self] = frames[-1].unit
                    nodes += [following for following, _ in node.next_functions]
        return result

    @contextlib.contextmanager
    def _within(self, frame: _Frame) -> Iterator[None]:
        """Torch turns a function mode off for a backward pass, and another thread has neither mode."""
        with contextlib.ExitStack() as stack:
            functions = torch.overrides._get_current_function_mode_stack()
            if frame.module is not None and not any(isinstance(mode, _Functions) for mode in functions):
                stack.enter_context(_Functions(self))
            if frame.module is not None and not torch._C._len_torch_dispatch_stack():
                stack.enter_context(_Operators(self))
            self._thread.frames.append(frame)
            stack.callback(self._thread.frames.pop)
            yield

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        self._thread.is_paused = True
        try:
            with _disable_current_modes():
                yield
        finally:
            self._thread.is_paused = False


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.call_function(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which is turned off."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        if torch.is_inference_mode_enabled() and func.namespace == "aten":  # no autograd has taken it apart
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return self._recorder.call_operator(func, args, kwargs or {})


def record(ops: Ops, units: Units) -> None:
    """From now on, all that torch computes in this process is charged to the units."""
    recorder, call = _Recorder(ops, units), nn.Module._call_impl
    nn.Module._call_impl = lambda module, /, *args, **kwargs: recorder.call_module(call, module, args, kwargs)  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(recorder.begin_step)
    register_optimizer_step_post_hook(recorder.end_step)
    _Functions(recorder).__enter__()
    _Operators(recorder).__enter__()


def _values_of(leaf: Leaf, module: nn.Module, x: torch.Tensor) -> dict[str, Any]:
    return {
        name: x if given is None else getattr(module, given.name) if isinstance(given, Member) else given[0]
        for name, given in leaf.arguments
    }


def _is_running(function: Any) -> bool:
    return any(frame.f_code is function.__code__ for frame, _ in traceback.walk_stack(None))


def _targets_for(hidden: torch.Tensor) -> torch.Tensor:
    return torch.empty(hidden.shape[:-1], dtype=torch.int64, device="cpu")


def _as_op(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    if type(module).__module__.startswith("torch.nn.") and any(each.ndim > 1 for each in module.parameters()):
        return {}
    if kwargs or not args or not all(isinstance(each, torch.Tensor) for each in args):
        return {"why_no_reference": "it takes other arguments than tensors by position"}
    if isinstance(found := as_reference(module, args), str):
        return {"why_no_reference": found}
    return {"reference": found[0], "inputs": {name: described(value) for name, value in found[1].items()}}
