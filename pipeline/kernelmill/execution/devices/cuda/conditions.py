"""Calls a kernel in circumstances that bring out stray reads, unordered streams and races."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from kernelmill.execution.devices.base import Condition, Tensors
from kernelmill.execution.devices.cuda import driver
from kernelmill.execution.devices.storage import POISON, bytes_of, moved_to

CYCLES_PER_S = 2e9  # for torch.cuda._sleep, at about the highest clock: a slower one only makes the wait longer

_FENCED_BYTES = 2**25  # a larger input stays where it is
_ALIGNMENT = 16  # all that Triton specialises on, so a moved input runs the same compiled code
_LONGEST_DELAY_S = 0.1


@contextlib.contextmanager
def relocated(tensors: Tensors, condition: Condition) -> Iterator[Tensors]:
    """Moves the inputs for the call, and back afterwards so that the judge sees what it did to them."""
    homes = {name: home for name, tensor in tensors.items() if (home := _home(name, tensor, condition)) is not None}
    for name, home in homes.items():
        home.copy_(bytes_of(tensors[name]))
    yield tensors | {name: moved_to(home, tensors[name]) for name, home in homes.items()}
    for name, home in homes.items():
        bytes_of(tensors[name]).copy_(home)


def _home(name: str, tensor: torch.Tensor, condition: Condition) -> torch.Tensor | None:
    size = tensor.untyped_storage().nbytes()
    if condition == "exact":
        return torch.empty(size, dtype=torch.uint8, device=tensor.device)
    if not 0 < size <= _FENCED_BYTES:
        return None
    region = _region(name)
    start = (len(region) - size) // _ALIGNMENT * _ALIGNMENT if condition == "fenced_after" else 0
    return region[start : start + size]


@functools.cache
def _region(name: str) -> torch.Tensor:
    return driver.fenced(_FENCED_BYTES).fill_(POISON)


@contextlib.contextmanager
def arriving_late(tensors: Tensors, host_s: float, *, loaded: bool) -> Iterator[Tensors]:
    """Holds the caller's stream until the launcher has returned, with the inputs spoilt until then.

    Work on another stream that does not wait for the caller's reads the spoilt inputs. Work that waits, but that
    the caller's stream does not wait for, starts just as its result is taken.
    """
    caller, neighbour, ballast = _fixtures()
    storages = [bytes_of(tensor) for tensor in tensors.values()]
    saved = [storage.clone() for storage in storages]
    for storage, tensor in zip(storages, tensors.values(), strict=True):
        storage.fill_(POISON if tensor.is_floating_point() else 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(caller):
        torch.cuda._sleep(int(min(0.003 + 2 * host_s, _LONGEST_DELAY_S) * CYCLES_PER_S))
        for storage, values in zip(storages, saved, strict=True):
            storage.copy_(values)
        if loaded:
            neighbour.wait_stream(caller)
            with torch.cuda.stream(neighbour):
                for _ in range(16):
                    ballast.neg_()
        yield tensors
    torch.cuda.synchronize()


@functools.cache
def _fixtures() -> tuple[torch.cuda.Stream, torch.cuda.Stream, torch.Tensor]:
    # The caller goes first whenever two streams are ready; its priority also keeps it out of a kernel's own pool.
    return torch.cuda.Stream(priority=-1), torch.cuda.Stream(), torch.ones(2**23, device="cuda").neg_()


def drop_fixtures() -> None:
    _region.cache_clear()
    _fixtures.cache_clear()
