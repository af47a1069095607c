"""Shows on a model's own inputs that the exported ops leave its results as good as they were, and times both."""

import contextlib
import copy
import dataclasses
import inspect
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

from kernelmill.export.runtime.apply import apply, undo
from kernelmill.export.runtime.arguments import is_float
from kernelmill.export.runtime.leaves import Ops
from kernelmill.export.runtime.seeds import keeping_generators
from kernelmill.export.runtime.stats import stats

_ALLOWED, _NOISE = 2, 1e-5  # times the error that the model had; and what float32 may differ by anyway
_UNCLEAR = 0.5  # with such an error before, a result of zeros would pass
_ROUNDS, _WARM_UP_CALLS, _ROUND_S = 5, 3, 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class Proof:
    errors: dict[str, tuple[float, float]]  # before and after, as a share of the float32 result's norm
    before_ms: float
    after_ms: float
    kernel_calls: int  # in one step

    @property
    def passed(self) -> bool:
        return not (self.worse or self.unclear)

    @property
    def unclear(self) -> list[str]:
        return [name for name, (before, _) in self.errors.items() if not before < _UNCLEAR]

    @property
    def worse(self) -> list[str]:
        """One number's error is luck, so the loss may also be off by as much as the gradients were."""
        floors = {"loss": self.errors.get("gradients", (0, 0))[0]}
        limits = {name: max(before, floors.get(name, 0)) for name, (before, _) in self.errors.items()}
        return [name for name, (_, after) in self.errors.items() if not after <= _ALLOWED * limits[name] + _NOISE]

    def __repr__(self) -> str:
        width = max(map(len, [*self.errors, "error against float32"]))
        lines = [f"{'error against float32':{width}}  {'before':>9}  {'after':>9}"]
        lines += [f"{name:{width}}  {before:9.2e}  {after:9.2e}" for name, (before, after) in self.errors.items()]
        lines.append(f"{'a step, in ms':{width}}  {self.before_ms:9.2f}  {self.after_ms:9.2f}")
        verdict = "Passed" if self.passed else f"FAILED: the error has grown in {', '.join(self.worse)}"
        if self.unclear:
            verdict = f"FAILED: even without the ops, float32 gives other values for {', '.join(self.unclear)}"
        return "\n".join(
            [
                *lines,
                f"{verdict}. {self.before_ms / self.after_ms:.2f}x as fast, with {self.kernel_calls} calls of kernels.",
            ]
        )


def prove(model: nn.Module, ops: Ops, args: Sequence[Any], named: Mapping[str, Any]) -> Proof:
    """On copies, so the model stays as it is. Results are compared in eval mode, and from one seed."""
    before = _copy_of(model)
    undo(before)
    device = next(before.parameters(), torch.empty(0)).device
    wide_args, wide_named = tree_map(lambda v: v.float() if is_float(v) else v, (list(args), dict(named)))
    with torch.autocast(device.type, enabled=False), _seeded():
        try:
            truth = _step(_copy_of(before).float().eval(), wide_args, wide_named)
        except RuntimeError as error:
            error.add_note("prove was running a float32 copy of the model, which it needs to measure the errors.")
            raise
    apply(after := _copy_of(before), ops)
    errors = []
    for own in before, after:
        calls = _kernel_calls()
        with _in_eval_mode(own), _seeded():
            errors.append(_errors(_step(own, args, named), truth))
    calls = _kernel_calls() - calls
    del truth
    times = _times_ms([lambda own=own: _step(own, args, named) for own in (before, after)], device)
    return Proof({name: (errors[0][name], errors[1][name]) for name in errors[0]}, times[0], times[1], calls)


def _copy_of(model: nn.Module) -> nn.Module:
    """Pruning and `weight_norm` keep a computed weight, which deepcopy refuses."""
    for name, module in model.named_modules():
        if _holds_a_module(vars(module).get("forward")):
            raise ValueError(
                f"prove cannot copy {name or 'the model'}: its forward was replaced by a function, which would go on "
                "calling the original. Bind that function with types.MethodType"
            )
    kept = (value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value))
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in kept if not value.is_leaf})


def _holds_a_module(function: Any) -> bool:
    """One with parameters, or a method of one. A copy of the model shares its plain functions."""
    if not inspect.isfunction(function):
        return False
    names = inspect.getclosurevars(function)
    held = (*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ()))
    owners = (getattr(each, "__self__", each) for each in held)
    return any(isinstance(owner, nn.Module) and list(owner.parameters()) for owner in owners)


def _step(model: nn.Module, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, dict[str, torch.Tensor]]:
    """Without an output named loss, all single numbers stand in for it, and the first tensor adds to the gradients."""
    args, named = tree_map(_fresh, (list(args), dict(named)))
    leaves = tree_flatten_with_path(tree_map(_opened, model(*args, **named)))[0]
    outputs = {".".join(re.findall(r"\w+", keystr(path))) or "output": v for path, v in leaves if is_float(v)}
    if not outputs:
        raise ValueError("the model returns no floating tensor to compare")
    found = {name: {name: value} for name, value in outputs.items() if value.ndim}
    trained = [value for value in outputs.values() if value.requires_grad]
    losses = [outputs["loss"]] if "loss" in outputs else [v for v in trained or outputs.values() if not v.ndim]
    if losses:  # as one vector, so that a number near zero counts for little
        found["loss"] = {"loss": torch.cat([loss.detach().flatten().float() for loss in losses])}
    roots = [loss for loss in losses if loss.requires_grad]
    if not (roots and "loss" in outputs):
        roots += [value for value in trained if value.ndim][:1]
    if roots:
        weights = [torch.arange(root.numel(), device=root.device).cos().view(root.shape).to(root) for root in roots]
        torch.autograd.backward(roots, weights)
        if gradients := {name: own.grad for name, own in model.named_parameters() if own.grad is not None}:
            found["gradients"] = gradients
        model.zero_grad()
    return found


def _opened(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _fresh(value: Any) -> Any:
    """No run may share a graph, a cache or memory that it could change with another, or with the caller."""
    if torch.is_tensor(value):
        return value.detach().requires_grad_(value.requires_grad).clone()
    return copy.deepcopy(value)


def _errors(found: Mapping[str, Mapping[str, torch.Tensor]], truth: Mapping[str, Any]) -> dict[str, float]:
    """Each parameter's gradient counts alike, however small it is; but not one that is only noise."""
    errors = {}
    for kind, wanted in truth.items():
        norms = {name: float(value.detach().to_dense().nan_to_num(0, 0, 0).norm()) for name, value in wanted.items()}
        least = 1e-3 * statistics.median(norms.values()) or 1e-30
        shares = [
            _distance(found[kind].get(name, value.new_zeros(())).detach(), value.detach()) / max(norms[name], least)
            for name, value in wanted.items()
        ]
        errors[kind] = statistics.fmean(share**2 for share in shares) ** 0.5
    return errors


def _distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """Both may hold the same infinity, as masked logits do."""
    found, wanted = found.to_dense(), wanted.to_dense()
    return float((found - wanted).masked_fill(found == wanted, 0).norm())


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """The caller's generators stay as they were."""
    with keeping_generators():
        torch.manual_seed(0)
        yield


def _times_ms(steps: Sequence[Callable[[], Any]], device: torch.device) -> list[float]:
    def each_of(step: Callable[[], Any], count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - began) / count

    count = max(int(_ROUND_S / max(each_of(step, _WARM_UP_CALLS) for step in steps)), 1)
    rounds = [[each_of(step, count) for step in steps] for _ in range(_ROUNDS)]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    for module, mode in modes.items():
        module.training = mode


def _kernel_calls() -> int:
    return sum(counts["kernel"] for counts in stats().values())
