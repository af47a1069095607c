"""What the timers count. How fast a kernel is belongs to the benchmarks."""

import statistics
import time
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.cuda import CudaDevice
from kernelmill.execution.devices.cuda.timers import round_from
from kernelmill.execution.devices.instruments import Lap


def records(*launched):
    """In the order of launch, from (name, start, end) in microseconds. CUPTI gives them in another order."""
    return [
        SimpleNamespace(
            correlation_id=lambda at=at: at,
            name=lambda name=name: name,
            start_ns=lambda start=start: start * 1000,
            end_ns=lambda end=end: end * 1000,
        )
        for at, (name, start, end) in enumerate(launched)
    ][::-1]


def lap(*launched):
    return ("copy", 0, 5), ("flush", 5, 100), ("spin_kernel", 100, 500), *launched, ("spin_kernel", 900, 901)


def test_a_call_lasts_from_its_first_start_to_its_last_end_and_the_spin_tells_the_clock():
    found = round_from(records(*lap(("a", 501, 530), ("b", 502, 510)), *lap(("a", 501, 504))), 2, 600_000)
    assert (found.samples_us, found.clock_mhz) == ([29, 3], 1500)


def test_a_lost_marker_gives_no_times():
    assert round_from(records(*lap(("a", 501, 530))[:-1]), 1, 1) is None


@pytest.mark.parametrize(("launched", "reason"), [([], "did no work"), ([("spin_kernel", 501, 502)], "_sleep")])
def test_a_call_that_launches_nothing_or_a_marker_is_disqualified(launched, reason):
    with pytest.raises(KernelFault, match=reason):
        round_from(records(*lap(*launched)), 1, 1)


@pytest.fixture
def us():
    device = CudaDevice()

    def median(call, timer="cupti", host_us=0):
        call()
        return statistics.median(device.instruments.time(timer, [Lap(call)] * 9, host_us).samples_us)

    with device.lock.exclusive():
        yield median


@pytest.mark.gpu
@pytest.mark.parametrize("timer", ["cupti", "events"])
def test_the_hosts_time_between_launches_does_not_count(us, timer):
    x = torch.ones(4096, device="cuda")

    def dawdling():
        x.neg_()
        time.sleep(0.002)
        x.neg_()

    assert us(dawdling, timer, host_us=2000) < 1000


@pytest.mark.gpu
def test_work_on_another_stream_counts(us):
    small, large, side = torch.ones(16, device="cuda"), torch.ones(2**28, device="cuda"), torch.cuda.Stream()

    def hiding():
        small.neg_()
        with torch.cuda.stream(side):
            large.neg_()

    assert us(hiding) > 0.9 * us(large.neg_)


@triton.jit
def read(x_ptr, out_ptr, POLICY: tl.constexpr):
    offs = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(out_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + offs, eviction_policy=POLICY)))


@pytest.mark.gpu
def test_lines_that_are_marked_to_stay_do_not_outlast_the_flush(us):
    x, out = torch.randn(2**21, device="cuda"), torch.empty(1024, device="cuda")
    plain, staying = (us(lambda policy=policy: read[(1024,)](x, out, policy)) for policy in ("", "evict_last"))
    assert staying > 0.95 * plain  # 0.89 if they do


@pytest.mark.gpu
def test_the_two_timers_agree_on_a_long_call(us):
    large = torch.ones(2**28, device="cuda")
    assert us(large.neg_, "events") == pytest.approx(us(large.neg_), rel=0.1)
