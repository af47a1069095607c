"""Stand-ins for what torch has only for a GPU. Repro scripts and exported packages get a copy of this module."""

import functools
import itertools
from types import SimpleNamespace
from typing import Any

import torch

CAPABILITY = 90
SHARED_BYTES = 232448

PROPERTIES = SimpleNamespace(
    name="stand-in for sm_90",
    major=CAPABILITY // 10,
    minor=CAPABILITY % 10,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block_optin=SHARED_BYTES,
    shared_memory_per_multiprocessor=SHARED_BYTES + 1024,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    warp_size=32,
)


@functools.cache
def add_wide_matmuls() -> torch.library.Library:
    """`torch.mm(a, b, out_dtype=torch.float32)` and its like, which torch has only for a GPU."""
    library = torch.library.Library("aten", "IMPL")

    def matmul(name: str, *args: Any, out: torch.Tensor | None = None, **factors: Any) -> Any:
        *operands, dtype = args
        result = getattr(torch, name)(*(operand.to(dtype) for operand in operands), **factors)
        return result if out is None else out.resize_(result.shape).copy_(result)

    for name, overload in itertools.product(("mm", "addmm", "bmm", "baddbmm"), ("dtype", "dtype_out")):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}.{overload}", "CPU"):
            library.impl(f"{name}.{overload}", functools.partial(matmul, name), "CPU")
    return library
