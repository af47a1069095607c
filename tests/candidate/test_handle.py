import signal

import pytest

from kernelmill.errors import KernelFault
from kernelmill.judge.rig import Subject
from library.rigs import rig_of


def test_death_by_a_signal_without_a_name_is_a_crash():
    number = signal.SIGRTMIN + 6
    subject = Subject("v1.py", f"import signal\nsignal.raise_signal({number})".encode())
    with pytest.raises(KernelFault, match=f"was killed by signal {number}"), rig_of("vector_add").kernel(subject):
        pass
