"""Which sizes an axis can take, which of them are awkward, and how to make a case fit a budget."""

import math
import random
from collections.abc import Iterable, Iterator

from kernelmill.execution.devices.base import Budget
from kernelmill.spec.binding import BATCH
from kernelmill.spec.case import Case
from kernelmill.spec.expression import names_in
from kernelmill.spec.inputs import DType, Index, Order, TensorInput
from kernelmill.spec.model import Spec
from kernelmill.spec.words import BYTES_OF

# Primes, and both sides of the powers of two that tiles and blocks have; 65537 is past a grid's second dimension.
_AWKWARD = (
    0, 1, 2, 3, 7, 16, 17, 31, 33, 64, 65, 97, 127, 129, 255, 256, 257, 520, 1000, 1023, 1025, 2049, 4097, 8191,
    16385, 32769, 50257, 65537, 131073, 1000003,
)  # fmt: skip
_ALIGNED = (16, 48, 80, 144, 272, 512, 784, 1168, 2048, 4112)  # multiples of 16, but mostly not of a tile
_FEW_ROWS = (2, 6, 12, 18, 30)  # small, and mostly whole steps of a stride of 2 or 3
_LARGE_INPUT, _LARGE_PRODUCT = 2**22, 2**25
_TILE_ROWS = 16  # a matmul's programs take at least this many rows each
_TILE_COLUMNS = 64  # and with each step this many of another input's, as attention does of the keys


def ladder(spec: Spec, axis: str) -> list[int]:
    """The sizes worth trying, in ascending order."""
    return allowed(spec, axis, (spec.limits[axis].min, *_AWKWARD, spec.largest(axis)))


def aligned_ladder(spec: Spec, axis: str) -> list[int]:
    return allowed(spec, axis, _ALIGNED) or ladder(spec, axis)


def short_ladder(spec: Spec, axis: str) -> list[int]:
    return allowed(spec, axis, _FEW_ROWS) or ladder(spec, axis)


def allowed(spec: Spec, axis: str, wishes: tuple[int, ...]) -> list[int]:
    limits, top = spec.limits[axis], spec.largest(axis)
    sizes = limits.choice or [math.ceil(size / limits.multiple_of) * limits.multiple_of for size in wishes]
    return sorted({size for size in sizes if size <= top and not limits.objection(size)})


def outer_axes(spec: Spec) -> list[str]:
    """The axes that are no input's last.

    Beside one that has every axis, others such as a row's label do not count. Nor does a list of where groups end.
    """
    tensors = _with_every_axis(spec) or [tensor for tensor in spec.tensors.values() if not _is_list(tensor)]
    lasts = [tensor.shape[-1] for tensor in tensors if tensor.shape and tensor.shape[-1] != BATCH]
    inner = {name for extent in lasts for name in names_in(extent)}
    return [axis for axis in spec.limits if axis not in inner]


def _is_list(tensor: TensorInput) -> bool:
    return len(tensor.shape) == 1 and tensor.fixed_dtype in ("int32", "int64")


def pixel_axes(spec: Spec) -> list[str]:
    """For an op that slides filters over images, the axes that count its pixels. For any other op, none.

    The images are its first input, which has an order and a relation to an axis that it lacks, the window's.
    """
    images = next(iter(spec.tensors.values()))
    own = set(images.names)
    has_window = any(own & set(group) and set(group) - own for group in related_axes(spec))
    if not (isinstance(images.layout, Order) and has_window):
        return []
    outer = {name for dimension in images.layout.order[:-1] for name in names_in(images.shape[dimension])}
    return [axis for axis in spec.limits if axis in outer]


def _filter_axes(spec: Spec) -> list[str]:
    """The axes that belong neither to the images nor to the window."""
    taken = set(next(iter(spec.tensors.values())).names).union(*related_axes(spec))
    return [axis for axis in spec.limits if axis not in taken]


def related_axes(spec: Spec) -> list[list[str]]:
    """The axes of each relation that has several."""
    groups = [[name for name in names_in(relation) if name in spec.limits] for relation in spec.where]
    return [group for group in groups if len(group) > 1]


def is_row_wise(spec: Spec) -> bool:
    """Whether one input has every axis, so that the work grows no faster than the data."""
    return bool(_with_every_axis(spec))


def _with_every_axis(spec: Spec) -> list[TensorInput]:
    def axes_of(tensor: TensorInput) -> set[str]:
        return {name for extent in tensor.shape if extent != BATCH for name in names_in(extent)}

    return [tensor for tensor in spec.tensors.values() if axes_of(tensor) >= spec.limits.keys()]


def _storage_axes(spec: Spec) -> set[str]:
    """Those that only say how many slots there are to pick from, as a cache's pages do. They add no work."""
    slots = [own for own in spec.tensors.values() if isinstance(own.values, Index) and own.values.unique]
    picked = {name for own in slots for name in own.names}
    return picked - {name for own in slots for extent in own.shape if extent != BATCH for name in names_in(extent)}


def cost(spec: Spec, case: Case) -> Budget:
    """The smallest budget that holds the case. An empty axis counts as 1: a sum over it still has a result."""

    def count(sizes: Iterable[int]) -> int:
        return math.prod(max(size, 1) for size in sizes)

    batch, shapes, pixels = math.prod(case.batch), list(spec.shapes(case).values()), pixel_axes(spec)
    if pixels:  # with few channels and many filters, the result is far larger than any input
        shapes.append([case.axes[axis] for axis in pixels + _filter_axes(spec)])
    storage = _storage_axes(spec)
    axes = [axis for axis in pixels or outer_axes(spec) if axis not in storage]
    rows: float = count(case.axes[axis] for axis in axes)
    if not (pixels or is_row_wise(spec)):
        of_one = max(count(case.axes[axis] for axis in axes if axis in each.names) for each in spec.tensors.values())
        rows = max(of_one, rows / _TILE_COLUMNS)
    return Budget(
        elements=max(map(count, shapes)),
        volume=batch * count(size for axis, size in case.axes.items() if axis not in storage),
        rows=batch * rows / (1 if is_row_wise(spec) else _TILE_ROWS),
    )


def is_large(spec: Spec, case: Case) -> bool:
    """Whether the oracle needs gigabytes: for an input, or for the product of two, as the scores of attention are."""
    need, outer = cost(spec, case), outer_axes(spec)
    terms = min((max(size, 1) for axis, size in case.axes.items() if axis not in outer), default=1)
    return need.elements > _LARGE_INPUT or need.volume / terms > _LARGE_PRODUCT


def fits(spec: Spec, case: Case, budget: Budget) -> bool:
    if spec.objection(case):
        return False
    need = cost(spec, case)
    return need.elements <= budget.elements and need.volume <= budget.volume and need.rows <= budget.rows


def scaled_down(spec: Spec, case: Case, budget: Budget) -> Case | None:
    """The case with axes halved until it fits; None if it cannot be.

    Where the work is row by row, rows are dropped first: their length decides which path a kernel takes.
    """
    first = outer_axes(spec) if is_row_wise(spec) else []
    if not fits(spec, case, budget):
        case = case.model_copy(update={"batch": [min(size, 2) for size in case.batch]})
    while not fits(spec, case, budget):
        order = sorted(case.axes, key=lambda axis, at=case: (axis not in first, -at.axes[axis]))  # type: ignore[misc]
        smaller = next((c for c in _halvings(spec, case, order) if not spec.objection(c)), None)
        if smaller is None:
            return None
        case = smaller
    return case


def resized(case: Case, axes: dict[str, int]) -> Case:
    return case.model_copy(update={"axes": case.axes | axes})


def _halvings(spec: Spec, case: Case, order: list[str]) -> Iterator[Case]:
    """Each axis alone, and then together with those that a relation ties it to."""
    for axis in order:
        size = case.axes[axis]
        tied = {axis}.union(*(group for group in related_axes(spec) if axis in group))
        if size > 1:
            yield resized(case, {axis: size // 2})
            yield resized(case, {name: max(case.axes[name] // 2, 1) for name in tied})
            yield from (resized(case, {axis: rung}) for rung in reversed(ladder(spec, axis)) if 0 < rung < size)


def around(
    spec: Spec,
    case: Case,
    lead: dict[str, int],
    ladders: dict[str, list[int]],
    budget: Budget,
    rng: random.Random,
    tries: int = 400,
) -> Case | None:
    """Draws the other axes, from ever smaller sizes, until the case keeps the spec and the budget."""
    for attempt in range(tries):
        reach = 1 - attempt % (tries // 4) / (tries // 4)
        drawn = {axis: rng.choice(sizes[: math.ceil(len(sizes) * reach)]) for axis, sizes in ladders.items()}
        sized = resized(case, drawn | lead)
        if attempt % 2 and spec.objection(sized):
            sized = _in_proportion(spec, sized, lead, rng)
        within = all(0 < size <= ladders[axis][-1] for axis, size in sized.axes.items() if axis not in lead)
        if within and fits(spec, sized, budget):
            return sized
    return None


def _in_proportion(spec: Spec, case: Case, lead: dict[str, int], rng: random.Random) -> Case:
    """Gives the axes of some relations the proportions that they have in a workload: chance seldom meets `H == 4*G`."""
    known = rng.choice(spec.workload_cases).axes
    for group in related_axes(spec):
        anchor = next((axis for axis in group if axis in lead), None) or rng.choice(group)
        if known[anchor] and rng.random() < 0.75:
            case = resized(case, {axis: known[axis] * case.axes[anchor] // known[anchor] for axis in group})
    return case


def widest_dtype(spec: Spec) -> DType:
    return max(spec.dtypes, key=lambda name: ("float" in name, BYTES_OF[name]))
