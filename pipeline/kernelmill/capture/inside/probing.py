"""Keeps the recorder's trial calls of a module apart from what the script is doing."""

import contextlib
import random
import sys
from collections.abc import Iterator

import torch
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from kernelmill.export.runtime.tracing import OneThread


def is_tracing() -> bool:
    """Then a look at a size would become part of the script's graph, and the sizes may be no numbers."""
    return (
        torch.compiler.is_dynamo_compiling()  # first, since a strict torch.export could not trace the others
        or torch._C._is_tracing()
        or (is_fx_symbolic_tracing() and not OneThread.turn.locked())  # else it is the recorder's, in another thread
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def is_lazy(module: nn.Module) -> bool:
    """Whether it still waits for a call to tell the shape of a parameter."""
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Outside the script's transforms and checkpoints, and with its random numbers left as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        # A checkpoint would count the tensors that a probe saves. torch.func.grad allows no hooks, so it has none.
        if torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept))
        uses_gpu = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
        stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if uses_gpu else []))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield
