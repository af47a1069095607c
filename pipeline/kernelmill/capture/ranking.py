"""Each unit's share of a script's work, and how much of that a kernel at the floor would save."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from kernelmill.capture.found import Cost, Unit
from kernelmill.export.runtime.regions import layout_of
from kernelmill.records.environment import Ceilings

# Without a GPU only their ratio counts. It is about that of an H100 in 16 bits.
_NOMINAL = Ceilings(bytes_per_s=3e12, flops_per_s={"bfloat16": 8e14})
_MARKS = {"contiguous": "", "transposed": ".T"}
_MOST_ROWS, _LEAST_SHOWN = 25, 0.001


@dataclass(frozen=True)
class Row:
    unit: Unit
    forward: float  # as shares of the whole
    backward: float
    saving: float | None  # None: its floor is not known
    us: float | None  # of all its calls, on the GPU

    @property
    def share(self) -> float:
        return self.forward + self.backward

    @property
    def name(self) -> str:
        return self.unit.name + ", between its parts" * self.unit.has_children

    @property
    def shapes(self) -> str:
        tensors = list(self.unit.tensors.values())
        layouts = [layout_of(tensor.shape, tensor.strides) for tensor in tensors[:2]]
        shapes = [
            f"{tensor.shape}{_MARKS.get(layout, ' strided')}" for tensor, layout in zip(tensors, layouts, strict=False)
        ]
        return " ".join([tensor.dtype for tensor in tensors[:1]] + shapes)

    def as_data(self) -> dict[str, Any]:
        figures = {"share": self.share, "forward": self.forward, "backward": self.backward, "saving": self.saving}
        shapes = {name: tensor.shape for name, tensor in self.unit.tensors.items()}
        own = {"op": self.unit.name, "kind": self.unit.kind, "shapes": shapes, "calls": self.unit.calls}
        return own | figures | {"us": self.us}


def is_timed(units: Sequence[Unit]) -> bool:
    return any(cost.us is not None for unit in units for costs in unit.costs for cost in costs)


def rank(units: Sequence[Unit], ceilings: Ceilings | None) -> list[Row]:
    """With the ceilings of the GPU that has timed them, work on the host does not count."""
    rates = ceilings or _NOMINAL

    def floor_us(unit: Unit, moved: float, flops: float) -> float:
        dtype = next((tensor.dtype for tensor in unit.tensors.values()), "")
        rate = rates.flops_per_s.get("tf32" if dtype == "float32" else dtype, rates.flops_per_s["bfloat16"])
        return 1e6 * max(moved / rates.bytes_per_s, flops / rate)

    def us_of(unit: Unit, cost: Cost) -> float:
        each = floor_us(unit, cost.bytes, cost.flops) if cost.us is None else cost.us
        return cost.count * each * (cost.is_on_gpu or not ceilings)

    passes = [[sum(us_of(unit, cost) for cost in costs) for costs in unit.costs] for unit in units]
    total, rows = sum(map(sum, passes)) or 1, []
    for unit, spent in zip(units, passes, strict=True):
        flops = [sum(cost.count * cost.flops for cost in costs) for costs in unit.costs]
        least = [floor_us(unit, *each) for each in zip(unit.least_bytes, flops, strict=True)]
        saving = sum(max(us - floor, 0) for us, floor in zip(spent, least, strict=True)) / total
        is_known = any(unit.least_bytes) and not unit.has_children
        figures = spent[0] / total, spent[1] / total, saving if is_known else None
        rows += [Row(unit, *figures, sum(spent) if ceilings else None)] * any(spent)
    return sorted(rows, key=lambda row: -row.share)


def in_words(rows: Sequence[Row]) -> str:
    def percent(share: float | None) -> str:
        return f"{share:.1%}" if share and share >= _LEAST_SHOWN / 2 else "-"

    shown = [row for row in rows[:_MOST_ROWS] if row.share >= _LEAST_SHOWN]
    table = [
        [row.name, row.shapes, row.unit.calls or "", *map(percent, (row.share, row.forward, row.backward, row.saving))]
        for row in shown
    ]
    if rest := rows[len(shown) :]:
        table.append([f"{len(rest)} more", "", "", percent(sum(row.share for row in rest))])
    titles = ["op", "shapes", "calls", "share", "forward", "backward", "could save"]
    basis = (
        "Shares are of the bytes moved and the FLOPs, since the script did not use a GPU."
        if rows[0].us is None
        else f"Shares are of {sum(row.us or 0 for row in rows) / 1e3:.1f} ms on the GPU."
    )
    lines = tabulate(table, titles, disable_numparse=True, colalign=["left"] * 2 + ["right"] * 5)
    return f'{lines}\n{basis} "Could save" is the share that a kernel at the floor would save.'
