"""Compiles a file of small launchers for sm_90 through the "describe" request, all in one process."""

import contextlib
import functools
import re

from kernelmill.execution.devices.chips import CHIPS
from kernelmill.spec.kernel import Kernel
from library.harnesses import harness_of

CHIP = CHIPS["sm_90"]
SIDE = 4096
SOLVE = "\nCONFIGS = [{calls}]\n\n\ndef solve(a, b, config):\n    config(a, b)\n"


@contextlib.contextmanager
def describing(file):
    """Gives a function from the name of a launcher, which takes two float16[4096, 4096], to its kernels' facts."""
    source = file.read_text()
    names = re.findall(r"(?m)^def (\w+)\(a, b\)", source)
    harness = harness_of("matmul", workloads=[{"M": SIDE, "N": SIDE, "K": SIDE, "dtype": "float16"}])
    kernel = Kernel(file.name, (source + SOLVE.format(calls=", ".join(names))).encode())
    with harness.kernel(kernel, "compile", chip=CHIP) as compiler:

        @functools.cache
        def kernels_of(name):
            compiler.config = names.index(name)
            return compiler.ask(harness.blank_staging(harness.spec.workload_cases[0]).request("describe")).compiled

        yield kernels_of
