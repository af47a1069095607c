import pytest

from kernelmill.execution.devices.cuda import driver

MIB = 2**20


@pytest.mark.parametrize(("size", "allocated"), [(1, 2 * MIB), (2 * MIB, 2 * MIB), (999 * MIB + 256, 1000 * MIB)])
def test_shared_memory_is_allocated_in_large_pages_and_handed_out_at_its_size(monkeypatch, size, allocated):
    calls = {}
    monkeypatch.setattr(driver, "_call", lambda name, *arguments: calls.update({name: arguments}))
    monkeypatch.setattr(driver, "_bytes_at", lambda _, count: count)
    assert (driver.share(size)[0], calls["cuMemAlloc_v2"][1].value) == (size, allocated)
