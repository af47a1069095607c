"""Cases in which a recurrence remembers its state over a whole long row. On plain values it forgets within a block."""

import random
from collections.abc import Collection, Iterator, Sequence

from kernelmill.spec.case import Case
from kernelmill.spec.inputs import Range
from kernelmill.spec.model import Spec

_SCANS = {"cumprod", "cumsum", "logcumsumexp", "select", "unbind"}  # the last two are in a reference's loop
# A decay is near 1 for one of these, whether the op takes it as it is, or through exp, a sigmoid or a softplus.
# An input with bounds goes to one of them.
_RANGES = {"near-one": "highest", "small": "highest", "above": "lowest", "below": "lowest"}


def with_slow_decays(spec: Spec, long_ones: Sequence[Case], operators: Collection[str], seed: int) -> Iterator[Case]:
    """`operators` are the reference's."""
    rng = random.Random(seed)
    for case in long_ones if _SCANS.intersection(operators) else ():
        floats = {name: own.values for name, own in spec.tensors.items() if "float" in own.dtype_in(case.dtype)}
        for within, end in _RANGES.items():
            ranges = {name: end if isinstance(values, Range) else within for name, values in floats.items()}
            yield from [case.model_copy(update={"ranges": ranges, "seed": rng.getrandbits(62)})] * bool(ranges)
