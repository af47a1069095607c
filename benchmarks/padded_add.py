"""A vector addition with a known share of needless work."""

_SOURCE = """
import triton
import triton.language as tl

@triton.jit
def add(x_ptr, y_ptr, out_ptr, N, blocks, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    offs = tl.where(block < blocks, block, block - blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, offs < N) + tl.load(y_ptr + offs, offs < N), offs < N)

def solve(x, y):
    out, blocks = x.new_empty(len(x)), triton.cdiv(len(x), 1024)
    add[(round(blocks * {work}),)](x.contiguous(), y.contiguous(), out, len(x), blocks, 1024)
    return out
"""


def padded_add(work: float) -> str:
    """Above a `work` of 1, its last programs do the first blocks again, long after those have left the L2."""
    return _SOURCE.format(work=work)
