"""The call that a spec was derived from."""

from dataclasses import dataclass

from kernelmill.spec.case import Case

OWN_VALUES = "example"  # among a case's ranges: the example's own values, as far as they reach


@dataclass(frozen=True)
class Example:
    """A kernel has to get this call right.

    Nobody has promised that a derived spec's other cases are the kernel's business. So where the judge is `lenient`,
    a launcher may refuse them, and torch may do arithmetic beside a kernel. Both are reported.
    """

    case: Case
    tensors: bytes  # by name, as torch.save writes them
    lenient: bool
