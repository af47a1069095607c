"""The two timers. Before each call the L2 is emptied, and the GPU spins while the host queues the whole call.

The spin lasts a known number of cycles, so its length also tells the clock at which the call ran.
"""

import itertools
import statistics
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from kernelmill.errors import KernelFault, MachineFault
from kernelmill.execution.devices.cuda import driver
from kernelmill.execution.devices.instruments import Lap, Round

_MARKER = "spin_kernel"  # what torch.cuda._sleep launches
_LEAST_US = 0.001
# CUPTI 13.0 can lose the first kernel records of a session, one more in each (pytorch/pytorch#192021).
_SPARE_LAUNCHES = (32, 512, 4096)  # for each try
_sessions = itertools.count()


def by_cupti(laps: Sequence[Lap], lead_cycles: int) -> Round:
    """GPU activity records, from the first start to the last end of what a call launches on any stream."""
    speck = _flush_buffer()[:1]
    for spare in _SPARE_LAUNCHES:
        with _profiler() as profiler:
            for _ in range(spare + next(_sessions)):
                speck.neg_()
            for lap in laps:
                _between_markers(lap, lead_cycles)
            torch.cuda.synchronize()
        assert profiler.profiler and profiler.profiler.kineto_results
        events = [event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
        if found := round_from(events, len(laps), lead_cycles):
            return found
    raise MachineFault(f"CUPTI gave {len(events)} GPU records for {len(laps)} calls; is another profiler attached?")


def by_events(laps: Sequence[Lap], lead_cycles: int) -> Round:
    """A pair of CUDA events on the caller's stream, which adds some microseconds to each call."""
    spins, calls = zip(*(_between_events(lap, lead_cycles) for lap in laps), strict=True)
    return Round(samples_us=list(calls), clock_mhz=lead_cycles / statistics.median(spins))


@cache
def start_profiler() -> None:
    """The first start takes a second or more."""
    with _profiler():
        _flush_buffer().sum()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()


def round_from(events: list[Any], count: int, lead_cycles: int) -> Round | None:
    """A call's records lie between its two markers in the order of launch. None if a marker is missing."""
    events = sorted(events, key=lambda event: event.correlation_id())
    markers = [at for at, event in enumerate(events) if _MARKER in event.name()]
    if len(markers) > 2 * count:
        raise KernelFault("disqualified", "calls torch.cuda._sleep, with which the timer marks off its calls")
    if len(markers) < 2 * count:
        return None
    calls = [events[before + 1 : after] for before, after in zip(markers[::2], markers[1::2], strict=True)]
    if not all(calls):
        raise KernelFault("disqualified", "did no work on the GPU in a timed call")
    spin_us = statistics.median(_span_us([events[at]]) for at in markers[::2])
    return Round(samples_us=[_span_us(launched) for launched in calls], clock_mhz=lead_cycles / spin_us)


def _profiler() -> profile:
    # torch 2.11 warns of cycles where there are none (pytorch/pytorch#180348), which logs would lay to the kernel.
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    return profile(activities=[ProfilerActivity.CUDA])


def _between_markers(lap: Lap, lead_cycles: int) -> None:
    lap.prepare()
    _empty_the_l2()
    torch.cuda._sleep(lead_cycles)
    result = lap.call()
    torch.cuda.synchronize()
    torch.cuda._sleep(1)
    lap.take(result)


def _between_events(lap: Lap, lead_cycles: int) -> tuple[float, float]:
    """The microseconds of the spin and of the call."""
    spin, start, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    lap.prepare()
    _empty_the_l2()
    spin.record()
    torch.cuda._sleep(lead_cycles)
    start.record()
    result = lap.call()
    end.record()
    lap.take(result)  # at once: work on another stream that the events did not wait for is then missing from it
    torch.cuda.synchronize()
    return spin.elapsed_time(start) * 1000, max(round(start.elapsed_time(end) * 1000, 3), _LEAST_US)


def _empty_the_l2() -> None:
    """By a read: a write would leave dirty lines for the timed call to pay for."""
    driver.forget_cache_priorities()  # or megabytes that the last call loaded with evict_last would outlast the read
    _flush_buffer().sum()


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(torch.cuda.get_device_properties(0).L2_cache_size, dtype=torch.float32, device="cuda")


def _span_us(events: list[Any]) -> float:
    return max((max(event.end_ns() for event in events) - min(event.start_ns() for event in events)) / 1000, _LEAST_US)
