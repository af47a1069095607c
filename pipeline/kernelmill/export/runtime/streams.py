"""Runs the kernels that keep scratch buffers between calls, so that no two of their calls ever overlap.

All go to the default stream of one GPU, which also owns their memory, and the caller's stream waits for them.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

_turn = threading.RLock()
_home: list[torch.device] = []  # the first GPU that such a kernel has run on


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def obstacle(device: torch.device) -> str | None:
    """Why such a kernel cannot run now."""
    if device.type != "cuda":
        return None
    if _home and device != _home[0]:
        return f"the kernel keeps scratch buffers on {_home[0]}"
    if is_capturing(device):
        return "the kernel keeps scratch buffers, which CUDA graphs would share"
    return None


@contextlib.contextmanager
def in_turn(device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Gives a list for the results, whose memory must not be reused while the caller's stream needs it."""
    results: list[torch.Tensor] = []
    with _turn:
        if device.type != "cuda":
            yield results
            return
        _home[:] = _home or [device]
        caller, home = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
        if caller == home:
            yield results
            return
        home.wait_stream(caller)
        with torch.cuda.stream(home):
            yield results
        caller.wait_stream(home)
        for result in results:
            result.record_stream(caller)
