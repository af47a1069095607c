import math

import pytest

from kernelmill.execution.gpus import jobs_per_gpu, take_seats
from kernelmill.execution.host import Gpu

GPU = Gpu(uuid="GPU-seats", name="NVIDIA Stand-in", driver="580.1", memory_mib=30000)


def has_room(count):
    def give_up():
        raise TimeoutError

    try:
        with take_seats(GPU, count, give_up):
            return True
    except TimeoutError:
        return False


@pytest.mark.parametrize(
    ("held", "room"), [(1, [True, True, False]), (2, [True, False, False]), (math.inf, [False] * 3)]
)
def test_jobs_share_a_gpus_memory_and_a_second_try_needs_all_of_it(held, room):
    assert jobs_per_gpu(GPU.memory_mib) == 3
    with take_seats(GPU, held):
        assert [has_room(count) for count in (1, 2, math.inf)] == room
    assert has_room(math.inf)
