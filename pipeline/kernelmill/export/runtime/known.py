"""The signatures that an op has seen, each with a function that serves it and decides nothing again.

The op's Python function looks a call up by its shapes and scalars. Under that key it takes the first entry whose guards
pass. The entry's function tests what the guards do not see, and may return MISS.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from kernelmill.export.runtime.arguments import tensors_in
from kernelmill.export.runtime.autocast import autocast_dtype
from kernelmill.export.runtime.choice import on_new_mode
from kernelmill.export.runtime.dispatch import Operator, Plan
from kernelmill.export.runtime.guards import PLAIN, are_modes_harmless, are_plain, guard, same_alignment
from kernelmill.export.runtime.limits import TensorRule
from kernelmill.export.runtime.source import Source

Entry = tuple[Any, ...]  # a guard for each tensor, the function, and the count that its calls add to

is_judged = False  # then even a first call is recorded and replayed, and under the judge's modes too

_MOST_KEYS, _MOST_ENTRIES = 4096, 8


class Known:
    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self.entries: dict[Hashable, tuple[Entry, ...]] = {}
        self._places = [at for at, rule in enumerate(operator.limits.inputs) if isinstance(rule, TensorRule)]
        on_new_mode.append(self.entries.clear)

    def learn(self, key: Hashable, *values: Any) -> Any:
        """Serves a call that has no entry. Its key's second call makes one, since many sizes come only once."""
        operator, tensors = self._operator, [values[at] for at in self._places]
        if key is None or operator.is_random or not are_plain(tensors, allows_modes=is_judged):
            return operator.public(*values)
        if len(self.entries) >= _MOST_KEYS:
            self.entries.clear()
        if key not in self.entries and not is_judged:
            self.entries[key] = ()
            return operator.public(*values)
        plan, guards = operator.plan(values), list(map(guard, tensors))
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
        return are_modes_harmless() and all(type(values[at]) in PLAIN for at in self._places)

    def _conditions(self, plan: Plan, values: Sequence[Any]) -> Source:
        """What the guards do not see."""
        source, limits = Source(len(values)), self._operator.limits
        tensors = {at: values[at] for at in self._places if values[at] is not None}
        device = next(iter(tensors.values())).device
        for at, tensor in tensors.items():
            if plan.choice.kernel or getattr(limits.inputs[at], "dense", False):
                source.require(same_alignment(f"t{at}", tensor))
        if plan.depends_on_capture and device.type == "cuda":
            stream, is_capturing = torch._C._cuda_getCurrentRawStream, torch._C._cuda_isCurrentStreamCapturing
            # The default stream cannot be captured, which spares most calls a question to the driver.
            captures = f"{source.name(stream)}({device.index}) and {source.name(is_capturing)}()"
            source.require(captures if stream(device.index) and is_capturing() else f"not ({captures})")
        if dtype := autocast_dtype(device):
            source.require(f"{source.name(torch.get_autocast_dtype)}({device.type!r}) is {source.name(dtype)}")
        if limits.changed(values):
            overlaps = self._operator.chooser.overlaps
            source.require(f"{source.name(overlaps)}(({', '.join(source.arguments)},)) is {overlaps(values)}")
        return source

    def _by_torch(self, plan: Plan, values: Sequence[Any], source: Source) -> tuple[Any, Callable[..., Any]]:
        operator = self._operator
        operator.allow_torch(plan)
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
        from kernelmill.export.runtime.passes import write_passes  # it needs Triton, which a Mac lacks

        if plan.choice.keeps_scratch:
            is_written = False
        elif plan.is_training:
            is_written = write_passes(source, plan.serve, values, is_judged=is_judged)
        else:
            is_written = self._write_replay(plan, values, source)
        if not is_written:
            source.call(plan.serve)
        return source.function()

    def _write_replay(self, plan: Plan, values: Sequence[Any], source: Source) -> bool:
        from kernelmill.export.runtime.recording import record
        from kernelmill.export.runtime.replay import Replay

        if not (recording := record(plan.serve, values)):
            return False
        device, rules = tensors_in(values)[0].device, self._operator.limits.inputs
        for at in (at for at in self._places if getattr(rules[at], "mutated", False)):
            source.lines.append(f"{source.name(torch.autograd.graph.increment_version)}(t{at})")
        return Replay(recording, device, is_watched=is_judged).write(source)
