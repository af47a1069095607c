"""What a compiled kernel does with memory and the tensor cores, from its listing."""

import re
from collections import Counter
from typing import Any

from kernelmill.execution.inspection.transfers import Flops
from kernelmill.execution.inspection.walk import DOTS
from kernelmill.records.listing import Listing
from kernelmill.records.measurement import Access, Direction, Product

_KINDS: dict[str, Direction] = {"ld": "load", "st": "store", "atom": "atomic", "red": "atomic"}
_PLAIN = re.compile(r"(?<![\w.])(ld|st|atom|red)(\.\S*?)?\.global(\.\S+)")
_ELEMENT = re.compile(r"\.(?:bf|[bsuf])(\d+)(x2)?(?!\w)")
_VECTOR = re.compile(r"\.v(\d)\b")
_STAGED = re.compile(r"\bcp\.async\.c[ag]\.shared\.global\S*\s+\[[^]]*\],\s*\[[^]]*\],\s*(\w+)")
_TENSOR_CORES = re.compile(r"\b(wgmma|tcgen05|mma)\.(?:mma|sync|sp)")
_DOT = re.compile(rf"\b(?:{'|'.join(map(re.escape, DOTS))})\s")


def facts_in(listing: Listing, flops: Flops) -> dict[str, Any]:
    """Fields of a CompiledKernel."""
    ptx = listing.stages.get("ptx", [])
    counts: Counter[tuple[Direction, int, int | None]] = Counter()
    instruction_at: dict[int | None, str] = {}
    for text, line in ptx:
        if (found := _PLAIN.search(text)) and (element := _ELEMENT.search(found[3])):
            vector = _VECTOR.search(found[3])
            elements = int(vector[1] if vector else 1) * (2 if element[2] else 1)
            counts[_KINDS[found[1]], elements * int(element[1]) // 8, line] += 1
        elif found := _STAGED.search(text):
            counts["load", int(found[1], 0), line] += 1
        elif found := _TENSOR_CORES.search(text):
            instruction_at[line] = found[1]
    dots = dict.fromkeys(line for text, line in listing.stages.get("ttgir", []) if _DOT.search(text))
    # The compiler may give an instruction the line of a neighbour, and then any dot could be its own.
    astray = next((instruction for line, instruction in instruction_at.items() if line not in dots), None)
    matmuls = [
        Product(line=line, instruction=instruction_at.get(line, astray), flops=flops[line, False]) for line in dots
    ]
    matmuls += [
        Product(line=line, instruction=None, flops=n, by_hand=True) for (line, hand), n in flops.items() if hand
    ]
    return {
        "accesses": [Access(kind=kind, bytes=size, line=line, count=n) for (kind, size, line), n in counts.items()],
        "products": matmuls,
        "tma": any("cp.async.bulk.tensor" in text or "cp.reduce.async.bulk.tensor" in text for text, _ in ptx),
    }
