"""Finds the other ways in which a model calls a reference: with defaults, and with more or fewer leading dimensions."""

import contextlib
import inspect
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from kernelmill.errors import SpecError
from kernelmill.execution.devices.storage import same_bits
from kernelmill.records.op import Folding
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import Choice, Constant, Order
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.sizes import resized, widest_dtype
from kernelmill.verify.oracle.reference import Inputs, Reference

_MOST_CHOICES = 64
_ROUNDINGS = 32  # a batched matmul sums in another order than a plain one

Results = list[torch.Tensor] | None  # None: the reference refuses the call


def defaults_of(reference: Reference, calls: Sequence[Inputs]) -> dict[str, Any]:
    """Most of torch's functions have no signature. A default is then the value that acts as leaving it out does."""
    spec, found = reference.spec, _in_signature(reference)
    positional = [name for name, given in spec.inputs.items() if not given.keyword]
    for name in reversed([name for name in spec.varying if name not in found]):
        later = positional[positional.index(name) + 1 :] if name in positional else []
        if all(other in found or isinstance(spec.inputs[other], Constant) for other in later):
            shorter = [{own: call[own] for own in call if own != name and own not in later} for call in calls]
            without = [_results(reference, call) for call in shorter]
            for level in spec.varying[name].levels if any(without) else ():
                if all(
                    _same(one, _results(reference, c | {name: level})) for one, c in zip(without, calls, strict=True)
                ):
                    found[name] = level
                    break
    return found


def last_dimensions(reference: Reference, calls: Sequence[Inputs]) -> list[int]:
    """The places of the scalars for which -1 and the number of the first input's last dimension are the same."""
    spec = reference.spec
    first, found = next(iter(spec.tensors)), []
    for at, (name, given) in enumerate(spec.inputs.items()):
        if isinstance(given, Choice | Constant) and -1 in given.levels and name in ("dim", "axis"):
            ranks = [(call, call[first].ndim) for call in calls if call[first] is not None]
            pairs = [[_results(reference, call | {name: dim}) for dim in (-1, rank - 1)] for call, rank in ranks]
            found += [at] if any(map(all, pairs)) and all(_same(*pair) for pair in pairs) else []
    return found


def foldings(reference: Reference, small: Case, returned_inputs: Collection[int]) -> Iterator[Folding]:
    spec = reference.spec
    axis = next(iter(next(iter(spec.tensors.values())).shape), "")
    with_rows = {name: tensor for name, tensor in spec.tensors.items() if axis in tensor.names}
    if axis not in spec.limits or spec.batched or reference.has_check:
        return
    if any(t.shape[:1] != [axis] or t.names.count(axis) > 1 or isinstance(t.layout, Order) for t in with_rows.values()):
        return
    listed = {name: given.levels for name, given in spec.scalars.items() if isinstance(given, Choice | Constant)}
    step = spec.limits[axis].multiple_of
    for levels in itertools.islice(itertools.product(*listed.values()), _MOST_CHOICES):
        scalars = dict(zip(listed, levels, strict=True))
        own = small.scalars | {name: level for name, level in scalars.items() if name in spec.varying}
        case = resized(small, {axis: 30 * step}).model_copy(update={"dtype": widest_dtype(spec), "scalars": own})
        # More rows may need more of something else, as unique slots need a larger cache.
        grown = [resized(case, {other: 30 * step * size}) for other, size in case.axes.items() if other != axis]
        if not (drawable := [each for each in (case, *grown) if _has_values(spec, each)]):
            continue
        with contextlib.suppress(SpecError):
            rows = _Rows(reference, reference.inputs(drawable[0]), list(with_rows))
            places = {list(spec.inputs).index(name): level for name, level in scalars.items()}
            for leading in [5, 6 * step], []:
                if (is_references := rows.takes(leading)) is not None:
                    new = rows.have_rows[: len(rows.have_rows) - len(spec.mutates)]
                    results = [has for at, has in enumerate(new) if at not in returned_inputs]
                    yield Folding(
                        scalars=places, adds_dimensions=bool(leading), results=results, is_references=is_references
                    )


def _has_values(spec: Spec, case: Case) -> bool:
    try:
        return not any(own.objection(spec.bindings(case), case.batch, case.dtype) for own in spec.tensors.values())
    except ValueError:
        return False


class _Rows:
    """Calls with some of the rows of those inputs. Raises SpecError."""

    def __init__(self, reference: Reference, inputs: Inputs, names: Sequence[str]) -> None:
        self._reference, self._inputs, self._names = reference, inputs, names
        count = len(inputs[names[0]])
        whole, half = reference.returned(inputs), reference.returned(self._first(count // 2))
        self.have_rows = [each.shape != part.shape for each, part in zip(whole, half, strict=True)]
        pairs = list(zip(whole, half, self.have_rows, strict=True))
        self._is_row_wise = all(
            len(each) == count and _close(each[: count // 2], part) for each, part, has in pairs if has
        )
        self._is_total = all(has or not each.ndim for each, _, has in pairs)  # as a loss is

    def takes(self, leading: list[int]) -> bool | None:
        """True if the reference takes them for rows, False if it refuses them, and None if they cannot be folded."""
        flat = self._inputs if leading else self._first(1)
        if not self._is_row_wise or not (results := _results(self._reference, flat)):
            return None
        shaped = {name: flat[name].reshape([*leading, *flat[name].shape[1:]]) for name in self._names}
        if not (found := _results(self._reference, flat | shaped)):
            return False if self._is_total else None
        wanted = [
            each.reshape([*leading, *each.shape[1:]]) if has else each
            for each, has in zip(results, self.have_rows, strict=True)
        ]
        return all(map(_close, wanted, found)) or None

    def _first(self, count: int) -> Inputs:
        return self._inputs | {name: self._inputs[name][:count].clone() for name in self._names}


def _in_signature(reference: Reference) -> dict[str, Any]:
    try:
        parameters = inspect.signature(reference.function).parameters
    except (TypeError, ValueError):
        return {}
    spec = reference.spec
    positional = [name for name, given in spec.inputs.items() if not given.keyword]
    by_input = {**parameters, **dict(zip(positional, parameters.values(), strict=False))}
    defaults = {name: by_input[name].default for name in spec.varying if name in by_input}
    return {name: value for name, value in defaults.items() if isinstance(value, int | float | str | None)}


def _results(reference: Reference, inputs: Inputs) -> Results:
    try:
        return reference.returned(inputs)
    except SpecError:
        return None


def _same(one: Results, other: Results) -> bool:
    return one is other if one is None or other is None else len(one) == len(other) and all(map(same_bits, one, other))


def _close(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    share = min(_ROUNDINGS * torch.finfo(one.dtype).eps, 2**-6) if one.is_floating_point() else 0
    largest = float(one.double().nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0
    return torch.allclose(one.double(), other.double(), rtol=0, atol=share * largest, equal_nan=True)
