"""What one ATen operator costs: its traffic and FLOPs, and on a GPU its time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from kernelmill.verify.oracle.flops import flop_counter
from kernelmill.verify.oracle.operators import BATCH_NORMS

_FORMULAS = flop_counter().flop_registry
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "lift_fresh", "new_empty", "new_empty_strided"}
_PICKS = {"embedding", "gather", "index", "index_select", "nll_loss_forward", "take"}  # they read what they write
_OPTIONS = (int, str, torch.dtype, torch.device)  # a float changes no cost, and may change in every step
_SAMPLES = 3
_HEAD_START = 400_000  # clocks for which the GPU is kept busy, so that the launch's own time does not count


@dataclass
class Cost:
    """Of the calls of one operator with one signature."""

    is_on_gpu: bool
    bytes: int
    flops: int
    count: int = 0
    laps: list[tuple[Any, Any]] = field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        us = min((1e3 * start.elapsed_time(end) for start, end in self.laps), default=None)
        return {"is_on_gpu": self.is_on_gpu, "count": self.count, "bytes": self.bytes, "flops": self.flops, "us": us}


class Costs:
    def __init__(self) -> None:
        self.known: dict[Any, Cost] = {}

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        if operator.is_view or name in _FREE or operator.namespace in ("c10d", "prim", "profiler"):
            return operator(*args, **kwargs)
        given = tensors_in((args, kwargs))
        options = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _OPTIONS)]
        key = (operator, *options, *((each.shape, each.stride(), each.dtype, each.is_cuda) for each in given))
        devices = [*(each.device for each in given), *(each for each in options if isinstance(each, torch.device))]
        gpu = next((device for device in devices if device.type == "cuda"), None)
        lap, cost = None, self.known.get(key)
        # A first call may load a kernel or choose an algorithm, for up to a second, so it is never timed.
        is_repeated = gpu and not cost and _is_repeatable(operator)
        if is_repeated:
            operator(*args, **kwargs)
        if gpu and (is_repeated or (cost and len(cost.laps) < _SAMPLES)):
            result, lap = _timed(lambda: operator(*args, **kwargs), gpu)
        else:
            result = operator(*args, **kwargs)
        if not cost:
            made = tensors_in(result) or (tensors_in(args[0]) if operator._schema.is_mutable else [])
            formula = _FORMULAS.get(operator.overloadpacket)
            cost = self.known[key] = Cost(
                any(each.is_cuda for each in (*given, *made)),
                bytes_of(made) + bytes_of(made if name in _PICKS else given),
                formula(*args, **kwargs, out_val=result) if formula else 0,
            )
        cost.count += 1
        cost.laps += [lap] if lap else []
        return result


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Those that have plain sizes and strides, and memory."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and not is_lazy(leaf)]
    return [each for each in tensors if each.layout == torch.strided and not (each.is_nested or each.is_meta)]


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """What a broadcast repeats counts once."""
    total = 0
    for tensor in tensors:
        repeats = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size and not stride]
        total += tensor.numel() * tensor.itemsize // torch.Size(repeats).numel()
    return total


def _is_repeatable(operator: Any) -> bool:
    """Whether the script cannot tell that it was called twice."""
    has_effects = operator._schema.is_mutable or torch.Tag.nondeterministic_seeded in operator.tags
    return operator.namespace == "aten" and not has_effects and operator.overloadpacket.__name__ not in BATCH_NORMS


def _timed(call: Callable[[], Any], device: torch.device) -> tuple[Any, tuple[Any, Any] | None]:
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return call(), None
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START)
        start.record()
        result = call()
        end.record()
        end.synchronize()
    return result, (start, end)
