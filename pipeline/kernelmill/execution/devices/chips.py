"""The GPUs that a version can be compiled for with no such GPU at hand."""

from kernelmill.records.measurement import Chip

CHIPS = {
    chip.target: chip
    for chip in (
        Chip(target="sm_80", processors=108, shared_bytes=166912),  # A100
        Chip(target="sm_86", processors=82, shared_bytes=101376, threads=1536, programs=16),  # RTX 3090
        Chip(target="sm_89", processors=128, shared_bytes=101376, threads=1536, programs=24),  # RTX 4090
        Chip(target="sm_90", processors=132, shared_bytes=232448),  # H100 and H200
        Chip(target="sm_100", processors=148, shared_bytes=232448),  # B200
        Chip(target="sm_120", processors=170, shared_bytes=101376, threads=1536, programs=24),  # RTX 5090
        Chip(target="gfx942", processors=304, shared_bytes=65536, warp_size=64),  # MI300X
    )
}
