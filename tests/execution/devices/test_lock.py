import subprocess
import threading

import pytest

from kernelmill.execution.devices.lock import DeviceLock


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELMILL_LOCK_DIR", str(tmp_path))


def enter(order, name, hold):
    """Takes the lock on another thread. That has got as far as it can when this returns."""

    def work():
        with hold(DeviceLock("card")):
            order.append(name)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join(0.5)
    return thread


def test_sharers_overlap_and_a_waiting_timer_goes_before_later_ones():
    order = []
    with DeviceLock("card").shared():
        enter(order, "early", DeviceLock.shared).join()
        waiting = [enter(order, "timer", DeviceLock.exclusive), enter(order, "late", DeviceLock.shared)]
        assert order == ["early"]
    for thread in waiting:
        thread.join()
    assert order == ["early", "timer", "late"]


def test_all_timers_that_wait_go_before_a_sharer_that_came_between_them():
    order, holds = [], [DeviceLock.exclusive, DeviceLock.shared, DeviceLock.exclusive]
    with DeviceLock("card").shared():
        waiting = [enter(order, hold.__name__, hold) for hold in holds]
    for thread in waiting:
        thread.join()
    assert order == ["exclusive", "exclusive", "shared"]


def test_a_timer_runs_while_a_sharer_has_lent_the_lock():
    order, lock = [], DeviceLock("card")
    with lock.shared():
        with lock.lent():
            enter(order, "during", DeviceLock.exclusive).join()
        waiting = enter(order, "after", DeviceLock.exclusive)
        assert order == ["during"]
    waiting.join()


def test_a_process_that_was_forked_during_a_hold_does_not_prolong_it():
    order, lock = [], DeviceLock("card")
    with lock.shared():
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock._use])
    with child:
        timer = enter(order, "timer", DeviceLock.exclusive)
        timer.join(30)
        assert order == ["timer"]


def test_each_thread_holds_a_lock_for_itself():
    order, lock = [], DeviceLock("card")
    with lock.exclusive():
        waiting = enter(order, "sharer", lambda _: lock.shared())
        assert order == []
    waiting.join()
    assert order == ["sharer"]


def test_another_card_is_not_held_up():
    order = []
    with DeviceLock("another card").exclusive():
        enter(order, "timer", DeviceLock.exclusive).join()
    assert order == ["timer"]
