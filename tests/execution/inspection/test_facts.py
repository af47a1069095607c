from functools import partial
from pathlib import Path

import pytest

from execution.inspection.described import CHIP, describing
from kernelmill.execution.inspection.describe import resident_programs
from kernelmill.records.measurement import CompiledKernel
from support import line_of

SAMPLES = Path(__file__).with_name("samples.py")
line = partial(line_of, SAMPLES.read_text())


@pytest.fixture(scope="module")
def kernels_of():
    with describing(SAMPLES) as found:
        yield found


def accesses(kernel):
    return {(access.kind, access.bytes, access.line) for access in kernel.accesses}


def transfers(kernel):
    return {(transfer.kind, transfer.argument, transfer.origin, transfer.bytes) for transfer in kernel.transfers}


def test_an_autotuned_kernel_with_atomics(kernels_of):
    (kernel,) = kernels_of("atomics")
    assert (kernel.line, kernel.launch_line) == (line("def accumulate"), line("# accumulate: launch"))
    assert (kernel.grid, kernel.launches, kernel.warps, kernel.autotuned, kernel.tma) == ([6], 1, 4, True, False)
    assert accesses(kernel) == {
        ("load", 16, line("# accumulate: load")),
        ("atomic", 16, line("# accumulate: block")),
        ("load", 4, line("# accumulate: scalar")),
        ("atomic", 4, line("# accumulate: scalar")),
    }
    assert transfers(kernel) == {
        ("load", "x_ptr", "input", 6 * 2048),
        ("atomic", "out_ptr", "new", 6 * 2048),
        ("load", "count_ptr", "new", 6 * 4),
        ("atomic", "count_ptr", "new", 6 * 4),
    }


def test_an_fp8_product_fed_by_pointers_and_by_tma(kernels_of):
    (kernel,) = kernels_of("fp8_product")
    (product,) = kernel.products
    assert (product.line, product.instruction, product.flops) == (line("# multiply: dot"), "wgmma", 2 * 64 * 64 * 8192)
    assert kernel.tma and accesses(kernel) == {("load", 16, line("# multiply: load"))}
    assert transfers(kernel) == {
        ("load", "a_ptr", "input", 64 * 8192),
        ("load", "b_desc", "input", 64 * 8192),
        ("store", "c_desc", "new", 64 * 64 * 4),
    }


def test_masks_tuples_and_branches_are_followed(kernels_of):
    (kernel,) = kernels_of("early_return")
    assert transfers(kernel) == {("load", "pointers", "input", 3 * 600), ("store", "pointers", "new", 3 * 600)}


def test_a_kernel_that_cannot_be_followed_keeps_its_other_facts(kernels_of):
    (kernel,) = kernels_of("endless")
    assert kernel.transfers == [] and {access.bytes for access in kernel.accesses} == {2}


def test_gluon(kernels_of):
    (kernel,) = kernels_of("in_gluon")
    assert kernel.line == line("def copy") and kernel.compile_s > 0
    assert accesses(kernel) == {("load", 8, line("# copy: load")), ("store", 8, line("# copy: store"))}
    assert transfers(kernel) == {("load", "x_ptr", "input", 102400), ("store", "out_ptr", "new", 102400)}


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "warps", "resident"),
    [(16, 0, 1, 32), (32, 0, 4, 16), (33, 0, 4, 12), (255, 0, 8, 1), (32, 115712, 4, 2), (32, 115713, 4, 1)],
)
def test_each_limit_on_the_programs_of_a_multiprocessor(registers, shared_bytes, warps, resident):
    kernel = CompiledKernel(name="", registers=registers, spilled_bytes=0, shared_bytes=shared_bytes)
    assert resident_programs(kernel, warps, CHIP) == resident
