"""A version's source and IR, as the page holds them."""

import base64
import contextlib
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kernelmill.errors import KernelmillError
from kernelmill.files import digest, digest_files
from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.records.listing import Listing
from kernelmill.records.measurement import CompiledKernel
from kernelmill.report.gather import VersionResults

MOST_LINES = 3000  # in one stage of one kernel


class Packed(Model):
    stages: str  # JSON, deflated, in base64
    too_long: list[str]  # the stages that are left out


class _Kept(Record):
    listings: dict[str, Packed] = {}


@dataclass(frozen=True)
class Kernel:
    name: str
    workload: int  # which it was compiled for
    packed: Packed


@dataclass(frozen=True)
class Code:
    source: str
    kernels: list[Kernel]


class Packer:
    """Packing would be most of a render's time, so what one has packed is kept in a file for the next."""

    def __init__(self, file: Path, without_paths: Callable[[str], str]) -> None:
        self._file, self._without_paths = file, without_paths
        self._own_key = digest_files(Path(__file__).parent.glob("*.py"))
        self._kept: dict[str, Packed] = {}
        self._used: dict[str, Packed] = {}
        with contextlib.suppress(FileNotFoundError, KernelmillError):
            self._kept = _Kept.read(file).listings

    def code_of(self, version: VersionResults) -> Code | None:
        """Each kernel once, as compiled for the first workload that launches it. None before `write` has run."""
        try:
            source = version.source
        except FileNotFoundError:
            return None
        kernels: dict[str, Kernel] = {}
        for workload, compiled in sorted(version.compiled.items()):
            for kernel in compiled:
                if kernel.name not in kernels and (packed := self._packed(version, kernel)):
                    kernels[kernel.name] = Kernel(kernel.name, workload, packed)
        return Code(source, list(kernels.values()))

    def keep(self) -> None:
        if self._used.keys() - self._kept.keys():
            _Kept(listings=self._used).write(self._file)

    def _packed(self, version: VersionResults, kernel: CompiledKernel) -> Packed | None:
        key = digest(self._own_key, str(version.plan.records["benchmark"]), kernel.key or "")
        if key in self._kept:
            self._used[key] = self._kept[key]
        elif listing := version.listing(kernel):
            self._used[key] = self._pack(listing)
        return self._used.get(key)

    def _pack(self, listing: Listing) -> Packed:
        """Texts and origins compress better apart. IR has paths only in strings, such as an assertion's."""
        stages = {
            stage: {
                "texts": [self._without_paths(text) if '"' in text else text for text, _ in lines],
                "origins": [origin or 0 for _, origin in lines],
            }
            for stage, lines in listing.stages.items()
            if len(lines) <= MOST_LINES
        }
        return Packed(
            stages=base64.b64encode(zlib.compress(json.dumps(stages, separators=(",", ":")).encode())).decode(),
            too_long=[stage.upper() for stage in listing.stages if stage not in stages],
        )
