"""Fits Triton's interpreter out as the judge does, so that a kernel which passed there runs here too."""

import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kernelmill.execution.devices.interpreter import language, masks
from kernelmill.execution.devices.interpreter.gpu_only import PROPERTIES, add_wide_matmuls

# The interpreter runs programs one by one, and lacks the instructions of sm_90.
_PROPERTIES = SimpleNamespace(
    **vars(PROPERTIES) | {"name": "stand-in for sm_80", "major": 8, "multi_processor_count": 2}
)


@functools.cache
def prepare_interpreter() -> None:
    """Of torch, it changes only calls that would be refused."""
    language.install()
    masks.install()
    try:
        from kernelmill.execution.devices.interpreter import numerics
    except ModuleNotFoundError as error:
        warnings.warn(f"the interpreter's bfloat16 and float8 are wrong until you install {error.name}", stacklevel=1)
    else:
        numerics.install()
    add_wide_matmuls()
    for name, answer in ("get_device_properties", _PROPERTIES), ("get_device_capability", (8, 0)):
        setattr(torch.cuda, name, _answering(getattr(torch.cuda, name), answer))


def _answering(ask: Callable[[Any], Any], answer: Any) -> Callable[[Any], Any]:
    return functools.wraps(ask)(lambda device=None: answer if str(device) == "cpu" else ask(device))
