"""Puts the exported ops into a model."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from kernelmill.export.runtime.gated import Gated, recognise_gated
from kernelmill.export.runtime.leaves import Ops, recognise_leaf
from kernelmill.export.runtime.loss import recognise_loss
from kernelmill.export.runtime.rotary import recognise_rotary
from kernelmill.export.runtime.swap import Swap, any_swap_of, swap_of
from kernelmill.export.runtime.tracing import Unlike


@dataclass(repr=False)
class Report:
    """Both tables are by the modules' names in the model."""

    model: nn.Module
    replaced: dict[str, str] = field(default_factory=dict)  # the op that each one runs
    left: dict[str, str] = field(default_factory=dict)  # why each one stays as it is

    def undo(self) -> None:
        undo(self.model)

    def __repr__(self) -> str:
        lines, modules = [], dict(self.model.named_modules())
        for title, table in ("Replaced", self.replaced), ("Left", self.left):
            groups: dict[tuple[str, str], list[str]] = {}
            for name, words in table.items():
                groups.setdefault((type(modules.get(name)).__name__, words), []).append(name or "the model")
            lines.append(f"{title}:{'' if table else ' nothing'}")
            lines += [
                f"  {len(names)} x {kind} ({names[0]}{', ...' * (len(names) > 1)}): {words}"
                for (kind, words), names in groups.items()
            ]
        return "\n".join(lines)


def apply(model: nn.Module, ops: Ops) -> Report:
    if not isinstance(model, nn.Module):
        raise TypeError(f"apply takes a torch.nn.Module, not {type(model).__name__}")
    report, known, fused = Report(model), dict[Any, Swap | str](), dict[nn.Module, str]()
    for name, module in model.named_modules():
        taken = "another package has replaced it" if any_swap_of(module) else ""
        found = swap_of(module) or taken or fused.get(module) or recognise(module, ops, known)
        if isinstance(found, Swap):
            found.attach(module)
            whole = found.whole if isinstance(found, Gated) else None
            report.replaced[name] = f"{whole.op} or {found.op}" if whole else found.op
            if isinstance(found, Gated) and found.activation:
                fused[getattr(module, found.activation[0])] = f"it is part of its parent's {found.op}"
        elif found:
            report.left[name] = found
    return report


def undo(model: nn.Module, find: Callable[[nn.Module], Any] = swap_of) -> None:
    for module in model.modules():
        if swap := find(module):
            swap.detach(module)


def recognise(module: nn.Module, ops: Ops, known: dict[Any, Swap | str]) -> Swap | str:
    """Or why not; nothing for a module that only holds others."""
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript has compiled it"
    if any(map(nn.parameter.is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False)))):
        return "its parameters have no shape before its first call"
    with _probing():
        if not module._modules:
            members = [(name, each.shape) for name, each in (*module.named_parameters(), *module.named_buffers())]
            own = {
                name: value for name, value in vars(module).items() if not name.endswith(("_parameters", "_buffers"))
            }
            if (key := (type(module), repr(members), repr(own))) not in known:
                try:
                    known[key] = recognise_leaf(module, ops)
                except Unlike as why:
                    known[key] = str(why)
            return known[key]
        reason = ""
        for attempt in recognise_rotary, recognise_gated, recognise_loss:
            try:
                return attempt(module, ops)
            except Unlike as why:
                reason = reason or str(why)
        return reason


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    """It is the same in any mode of the caller's, and leaves the caller's random numbers alone."""
    with contextlib.ExitStack() as stack, torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(_disable_current_modes())
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        torch.default_generator.manual_seed(0)
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            yield
