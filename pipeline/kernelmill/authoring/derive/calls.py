"""One call of the user's function, made from their code at any sizes, and where its tensors' values came from."""

import contextlib
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelmill.errors import KernelmillError, UsageError

# The spec's `values`, or an index's bound. None if the code gave the input a structure.
Origin = str | dict[str, Any] | int | None

_MOST_FLOATS = 2**20
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_"}
_FILLS = {"empty", "full", "ones", "ones_like", "zeros", "zeros_like"}  # placeholders, such as a norm's weight
_KEEPS = {"_to_copy", "clone", "detach", "permute", "t", "transpose", "view"}
_SCALES = {"add", "div", "mul", "sub"}


@dataclass(frozen=True)
class Call:
    inputs: dict[str, Any]
    run: Callable[[dict[str, Any]], Any]
    keywords: Collection[str] = ()
    parameters: Collection[str] = ()  # of a model
    buffers: Collection[str] = ()

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, torch.Tensor)}

    @property
    def scalars(self) -> dict[str, Any]:
        return {name: value for name, value in self.inputs.items() if not isinstance(value, torch.Tensor)}


def is_index(tensor: torch.Tensor) -> bool:
    """Whether its dtype is one for indices, lengths and offsets."""
    return tensor.dtype in (torch.int32, torch.int64)


Builder = Callable[[Sequence[int], str], Call]  # from a value for each knob, and a device


class Origins(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[torch.Tensor, Origin] = {}  # a tensor hashes by identity

    def of(self, tensor: torch.Tensor) -> Origin:
        return self._known.get(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._known[result] = self._origin(func.overloadpacket.__name__, args, result)
        if func._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0]._base is not None:
            self._known[args[0]._base] = None
        return result

    def _origin(self, name: str, args: Any, result: torch.Tensor) -> Origin:
        sources = [self.of(arg) for arg in args if isinstance(arg, torch.Tensor) and arg.ndim]
        if name == "randint":
            *low, high = args[:-1]
            return int(high) if low in ([], [0]) and is_index(result) else None
        if not result.is_floating_point():
            is_drawn = is_index(result) and sources and isinstance(sources[0], int)
            return sources[0] if is_drawn and name in _KEEPS else None
        if name in _DRAWS | _FILLS:
            return "real"
        if name == "_softmax" and args[1] in (-1, result.ndim - 1):
            return "probabilities"
        if sources in (["real"], ["positive"]) and name in _KEEPS | _SCALES | {"abs", "exp"}:
            return "positive" if name in ("abs", "exp") else sources[0]
        return "probabilities" if sources == ["probabilities"] and name in ("_to_copy", "clone") else None


class WithoutLargeFloats(TorchDispatchMode):
    """Code that makes inputs then gives its integers their values, and large floating tensors only their shapes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors) or (not tensors and "device" in kwargs):
            blanks, named = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            result = func(*blanks, **named | ({"device": torch.device("meta")} if "device" in named else {}))
            if tensors or (result.is_floating_point() and result.numel() > _MOST_FLOATS):
                return result
        return func(*args, **kwargs)


@contextlib.contextmanager
def blaming(*files: str) -> Iterator[None]:
    """Turns an error in the user's code into a refusal that names the line."""
    try:
        yield
    except KernelmillError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else files[0]
        cause = traceback.format_exception_only(error)[-1].strip().splitlines()[0]
        raise UsageError(f"{place}: {cause[:400]}") from error
