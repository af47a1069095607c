"""The signatures that an op has seen, each with a function that serves it and decides nothing again.

The op's Python function looks a call up by its shapes and scalars. Under that key it takes the first entry whose guards
pass. They are torch.compile's, and hold a tensor to its type, dtype, device, sizes, strides and dispatch keys, in which
autocast, inference mode and dispatch modes show. The entry's function tests what is left, and may return MISS.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from kernelmill.export.runtime.autocast import autocast_dtype
from kernelmill.export.runtime.choice import on_new_mode
from kernelmill.export.runtime.dispatch import Operator, Plan
from kernelmill.export.runtime.limits import TensorRule
from kernelmill.export.runtime.source import Source

Entry = tuple[Any, ...]  # a guard for each tensor, the function, and the count that its calls add to

is_judged = False  # then even a first call is recorded and replayed, and under the judge's modes too

_MOST_KEYS, _MOST_ENTRIES = 4096, 8
_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


class Known:
    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self.entries: dict[Hashable, tuple[Entry, ...]] = {}
        self._places = [at for at, rule in enumerate(operator.limits.inputs) if isinstance(rule, TensorRule)]
        on_new_mode.append(self.entries.clear)

    def learn(self, key: Hashable, *values: Any) -> Any:
        """Serves a call that has no entry. Its key's second call makes one, since many sizes come only once."""
        operator = self._operator
        if key is None or not self._is_plain(values):
            return operator.public(*values)
        if len(self.entries) >= _MOST_KEYS:
            self.entries.clear()
        if key not in self.entries and not is_judged:
            self.entries[key] = ()
            return operator.public(*values)
        plan, guards = operator.plan(values), [_guard(values[at]) for at in self._places]
        source, count = self._conditions(plan, values), operator.counts["kernel" if plan.choice.kernel else "torch"]
        if not plan.choice.kernel:
            result, run = self._by_torch(plan, values, source)
        elif is_judged:
            result = (run := self._by_kernel(plan, values, source))(*values)
        else:
            result = plan.serve(*values)  # first, so that whatever the launcher keeps is made by real launches
            run = self._by_kernel(plan, values, source)
        count[0] += 1
        self.entries[key] = ((*guards, run, count), *self.entries.get(key, ()))[:_MOST_ENTRIES]
        return result

    def may_skip_modes(self, *values: Any) -> bool:
        """If torch.set_default_device is the only function mode. It changes nothing for an op that has tensors."""
        modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
        return all(type(mode) is DeviceContext for mode in modes) and all(
            type(values[at]) in _PLAIN for at in self._places
        )

    def _is_plain(self, values: Sequence[Any]) -> bool:
        """Whether nothing traces, watches or transforms the call."""
        tensors = [values[at] for at in self._places]
        return (
            all(type(each) in _PLAIN and (each is None or each.layout == torch.strided) for each in tensors)
            and not (self._operator.is_random or torch._C._is_tracing() or torch._C._are_functorch_transforms_active())
            and not any(each.is_neg() or each.is_conj() for each in tensors if each is not None)
            and forward_ad._current_level < 0
            and (is_judged or not torch._C._len_torch_dispatch_stack())
        )

    def _conditions(self, plan: Plan, values: Sequence[Any]) -> Source:
        """What the guards do not see."""
        source, limits = Source(len(values)), self._operator.limits
        tensors = {at: values[at] for at in self._places if values[at] is not None}
        device = next(iter(tensors.values())).device
        for at, tensor in tensors.items():
            if plan.choice.kernel or getattr(limits.inputs[at], "dense", False):
                source.require(f"t{at}.data_ptr() % 16 == {tensor.data_ptr() % 16}")
        if plan.depends_on_capture and device.type == "cuda":
            is_capturing = torch.cuda.is_current_stream_capturing
            source.require(f"{source.name(is_capturing)}() is {is_capturing()}")
        if dtype := autocast_dtype(device):
            source.require(f"{source.name(torch.get_autocast_dtype)}({device.type!r}) is {source.name(dtype)}")
        if limits.changed(values):
            overlaps = self._operator.chooser.overlaps
            source.require(f"{source.name(overlaps)}(({', '.join(source.arguments)},)) is {overlaps(values)}")
        return source

    def _by_torch(self, plan: Plan, values: Sequence[Any], source: Source) -> tuple[Any, Callable[..., Any]]:
        operator = self._operator
        if not plan.shows_steps:
            operator.chooser.allow_torch(plan.choice.words)
        result, is_as_returned = operator.serve_by_torch(plan, values)
        if not is_as_returned:
            source.call(lambda *given: operator.serve_by_torch(plan, given)[0])
        elif source.lines or operator.keywords:
            names = dict(zip(source.arguments, (rule.name for rule in operator.limits.inputs), strict=True))
            given = [own for own, name in names.items() if name not in operator.keywords]
            named = ", ".join(f"{name!r}: {own}" for own, name in names.items() if name in operator.keywords)
            source.lines.append(f"return {source.name(operator.reference)}({', '.join(given)}, **{{{named}}})")
        return result, source.function() if source.lines else operator.reference

    def _by_kernel(self, plan: Plan, values: Sequence[Any], source: Source) -> Callable[..., Any]:
        """A call that needs gradients runs the launcher, whose autograd function has to see its tensors."""
        from kernelmill.export.runtime.recording import record  # they need Triton, which a Mac lacks
        from kernelmill.export.runtime.replay import Replay

        recording = None if plan.is_training or plan.choice.keeps_scratch else record(plan.serve, values)
        device, rules = next(filter(torch.is_tensor, values)).device, self._operator.limits.inputs
        for at in (at for at in self._places if recording and getattr(rules[at], "mutated", False)):
            source.lines.append(f"{source.name(torch.autograd.graph.increment_version)}(t{at})")
        if not (recording and Replay(recording, device, is_watched=is_judged).write(source)):
            source.call(plan.serve)
        return source.function()


def _guard(tensor: torch.Tensor | None) -> Callable[[Any], bool]:
    if tensor is None:
        return lambda value: value is None
    guards: Any = torch._C._dynamo.guards  # its stubs lack the tensors
    return guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]
