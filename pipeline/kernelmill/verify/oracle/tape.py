"""Records a call's operators, to find the elements of its inputs that marked elements of its results depend on.

Marks go back through the steps as gradients do. An operator with no rule here needs all of its operands.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelmill.verify.oracle.regions import Buffer, Key, Region

Arguments = dict[str, Any]  # by their names in the schema
Rule = Callable[[Region, torch.Tensor], None]  # marks an operand, given the marks of the result

_COPIES = {"_to_copy", "clone", "copy"}
_SCATTERS = {
    "index_put", "_index_put_impl", "index_copy", "index_fill", "index_add", "index_reduce",
    "scatter", "scatter_add", "scatter_reduce",
}  # fmt: skip
_OVERWRITES = {"copy", "fill", "zero"}
_BLANKS = {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"}


@dataclass
class Step:
    results: list[Region]
    operands: list[tuple[Region, Rule | None]]
    in_place: bool
    places: Key | None = None  # those of its result that a scatter writes
    accumulates: bool = False  # there

    def mark_writes_to(self, buffers: Collection[Buffer]) -> None:
        for result in self.results if self.in_place else ():
            if result.buffer in buffers:
                result.mark() if self.places is None else result.mark_at(self.places)

    def trace_back(self) -> None:
        """Moves the marks from its results to its operands."""
        found = [marks for result in self.results if (marks := result.marked()) is not None]
        if found and self.in_place and self.places is None:
            found[0] = found[0].clone()
        for result in self.results:
            if not self.in_place:
                result.buffer.marks = None
            elif found and not self.accumulates:
                result.clear(self.places)
        for region, rule in self.operands if found or not self.results else ():
            rule(region, found[0]) if rule else region.mark()


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()

    def region(self, tensor: torch.Tensor) -> Region:
        if (storage := tensor.untyped_storage()) not in self._buffers:
            self._buffers[storage] = Buffer(0, tensor.itemsize, tensor.device, is_mask=tensor.dtype == torch.bool)
        buffer = self._buffers[storage]
        buffer.elements = max(buffer.elements, storage.nbytes() // buffer.itemsize)
        return Region(buffer, tensor)

    def trace_back(self) -> None:
        while self.steps:
            self.steps.pop().trace_back()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        name, schema = func.overloadpacket.__name__.removesuffix("_"), func._schema.arguments
        given = {each.name: value for each, value in zip(schema, args, strict=False)} | (kwargs or {})
        operands = [(key, self.region(tensor)) for key, value in given.items() for tensor in _tensors(value)]
        written = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        outputs = _tensors([[given.get(key) for key in written], returned])
        results = list({region.buffer: region for region in map(self.region, outputs)}.values())
        is_view = not written and any(result.buffer is region.buffer for result in results for _, region in operands)
        if is_view or torch.Tag.inplace_view in func.tags or name in _BLANKS:
            return returned

        masks = {key for key, region in operands if region.buffer.is_mask}
        for result in results:
            buffer = result.buffer
            buffer.is_data |= any(region.buffer.is_data for _, region in operands)
            keeps_zeros = name in ("_softmax", "_safe_softmax") or (name in _COPIES and bool(masks))
            buffer.is_mask = keeps_zeros or (not buffer.is_data and (buffer.is_mask or bool(masks)))
        step = Step(results, [], bool(written))
        if written and name in _SCATTERS:
            step.places, step.accumulates = _key(name, given), _accumulates(name, given)
        is_unread = {"out", *(written if name in _OVERWRITES or step.places is not None else ())}
        is_pointwise = torch.Tag.pointwise in func.tags or name in (*_COPIES, "masked_fill")
        rules = _pointwise(name, given, masks) if is_pointwise and len(results) == 1 else _rules(name, given, masks)
        step.operands = [(region, rules.get(key)) for key, region in operands if key not in is_unread]
        self.steps.append(step)
        return returned


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _key(name: str, given: Arguments) -> Key:
    """The places that a gather or a scatter touches."""
    if "indices" in given:
        return given["indices"] if isinstance(given["indices"], list | tuple) else [given["indices"]]
    index, rank = given["index"], given["self"].ndim
    if name == "take":
        return torch.unravel_index(index % given["self"].numel(), given["self"].shape)
    if name.startswith("index"):
        return [*[None] * (given["dim"] % rank), index.reshape(-1)]
    key = [
        torch.arange(size, device=index.device).view(-1, *[1] * (rank - 1 - at)) for at, size in enumerate(index.shape)
    ]
    key[given["dim"]] = index
    return key


def _accumulates(name: str, given: Arguments) -> bool:
    return name.endswith("_add") or bool(given.get("accumulate") or given.get("reduce"))


def _pointwise(name: str, given: Arguments, masks: set[str]) -> dict[str, Rule]:
    kept: dict[str, torch.Tensor] = {}
    if name == "where" and "condition" in masks:
        kept = {"self": given["condition"].clone(), "other": ~given["condition"]}
    elif name == "masked_fill" and "mask" in masks:
        kept = {"self": ~given["mask"]}
    elif name in ("mul", "add") and len(masks) == 1:
        (mask,) = masks
        kept = {"other" if mask == "self" else "self": given[mask] != (0 if name == "mul" else -torch.inf)}

    def rule_for(where: torch.Tensor | None) -> Rule:
        return lambda region, marks: region.mark(marks if where is None else marks & where.to(marks.device))

    return {key: rule_for(kept.get(key)) for key in given}


def _rules(name: str, given: Arguments, masks: set[str]) -> dict[str, Rule]:
    """By operand. A rule holds no values but indices and masks."""
    if name == "embedding" or (name in ("index", "index_select", "gather", "take") and given["self"].ndim):
        key = _key(name, given)
        return dict.fromkeys(("self", "weight"), lambda region, marks: region.mark_at(key, marks))
    if name.startswith("_embedding_bag"):
        key = _key(name, given)
        return {"weight": lambda region, _: region.mark_at(key)}
    if name == "nll_loss_forward" and given["self"].ndim == 2:
        (rows,) = (given["target"] != given["ignore_index"]).nonzero(as_tuple=True)
        key = [rows, given["target"][rows]]
        return {"self": lambda region, _: region.mark_at(key)}
    if name == "sum" and given.get("dim"):
        summed = [at % max(given["self"].ndim, 1) for at in given["dim"]]
        shape = [1 if at in summed else size for at, size in enumerate(given["self"].shape)]
        return {"self": lambda region, marks: region.mark(marks.reshape(shape))}
    if name in ("mm", "bmm"):
        return _matmul(given, masks)
    if "scaled_dot_product" in name and (biases := masks & {"attn_mask", "attn_bias"}):
        seen = (given[biases.pop()] != -torch.inf).any(-2).unsqueeze(-1)
        seen = seen.any(-3, keepdim=True) if seen.ndim > 2 else seen  # heads may share their keys
        return dict.fromkeys(("key", "value"), lambda region, _: region.mark(seen))
    return {}


def _matmul(given: Arguments, masks: set[str]) -> dict[str, Rule]:
    """A row or a column is needed if a marked sum uses it, but not where the other factor is a mask's zeros."""

    def rule_for(other: str, outer: int) -> Rule:
        used = (given[other] != 0).any(outer, keepdim=True).mT if other in masks else None

        def rule(region: Region, marks: torch.Tensor) -> None:
            needed = marks.any(outer, keepdim=True)
            region.mark(needed if used is None else needed & used)

        return rule

    return {"self": rule_for("mat2", -1), "mat2": rule_for("self", -2)}
