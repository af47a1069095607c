"""Lets code that torch calls back run without a GPU: a custom op's body, a backward pass, and `wrap_triton`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from triton.runtime.interpreter import InterpretedFunction

from kernelmill.execution.devices.patching import Hook, around


def bridge_callbacks(pretence: Callable[[], AbstractContextManager[Any]]) -> None:
    """`pretence` makes the function mode that stands in for CUDA. Torch leaves such a mode before it calls back."""
    for_cuda: set[tuple[str, str]] = set()

    def pretending(function: Hook, /, *args: Any, **kwargs: Any) -> Any:
        with pretence():
            return function(*args, **kwargs)

    around(torch.autograd, "_engine_run_backward")(pretending)

    @around(torch.library.Library, "impl")
    def _register(original: Hook, library: Any, op_name: Any, fn: Hook, dispatch_key: str = "", **options: Any) -> None:
        """An op's body for CUDA serves the CPU, in place of any that it has for the CPU."""
        key, op = dispatch_key or library.dispatch_key, (library.ns, str(op_name).rpartition("::")[2])
        if library.ns in ("aten", "prims") or key == "Meta" or _is_torchs_own(fn):
            original(library, op_name, fn, dispatch_key, **options)
        elif key == "CUDA":
            for_cuda.add(op)
            original(library, op_name, functools.partial(pretending, fn), "CPU", **options | {"allow_override": True})
        elif not (key == "CPU" and op in for_cuda):
            original(library, op_name, functools.partial(pretending, fn), dispatch_key, **options)

    def wrap(original: Hook, kernel: Any) -> Any:
        """Torch 2.11 refuses an interpreted kernel."""
        return kernel if isinstance(kernel, InterpretedFunction) else original(kernel)

    for module in torch.library, torch._library.triton:
        around(module, "wrap_triton")(wrap)


def _is_torchs_own(body: Hook) -> bool:
    """Torch defines ops as it imports its parts. What `torch._library` wraps may be anyone's."""
    module = str(getattr(body, "__module__", None))
    is_wrapper = module.startswith(("torch._library", "torch.library"))
    return body is torch.library.fallthrough_kernel or (module.startswith("torch.") and not is_wrapper)
