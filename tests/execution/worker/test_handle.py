import signal

import pytest

from kernelmill.errors import KernelFault
from kernelmill.spec.kernel import Kernel
from library.harnesses import harness_of
from support import ADD


def test_death_by_a_signal_without_a_name_is_a_crash():
    number = signal.SIGRTMIN + 6
    kernel = Kernel("v1.py", f"import signal\nsignal.raise_signal({number})".encode())
    with pytest.raises(KernelFault, match=f"was killed by signal {number}"), harness_of("vector_add").kernel(kernel):
        pass


@pytest.mark.parametrize(
    ("ending", "is_transient"), [("kill -KILL $$", True), ("kill -SEGV $$", False), ("exit 255", False)]
)
def test_a_compiler_that_is_killed_from_outside_has_to_be_so_twice(tmp_path, ending, is_transient):
    (ptxas := tmp_path / "ptxas").write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo release 12.8 && exit\n{ending}')
    ptxas.chmod(0o755)
    settings = (
        f"triton.knobs.nvidia.ptxas = triton.knobs.nvidia.ptxas_blackwell = {str(ptxas)!r}\n"
        f"triton.knobs.cache.dir = {str(tmp_path)!r}"
    )
    harness, kernel = harness_of("vector_add"), Kernel("v1.py", f"{ADD}\n{settings}".encode())
    with pytest.raises(KernelFault, match="PTXAS") as raised, harness.kernel(kernel, "compile") as compiler:
        harness.compile(compiler, harness.spec.workload_cases[0])
    assert (raised.value.verdict, raised.value.transient) == ("crashed", is_transient)
