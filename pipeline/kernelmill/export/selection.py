"""What an op's records say that its package should hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelmill.benchmark.ranking import cost_of, front_among
from kernelmill.errors import UsageError
from kernelmill.execution.cuda_cpp import needs_more_than_triton
from kernelmill.export.interface import identifier
from kernelmill.records.op import Behaviour, Returns, SpecRecord
from kernelmill.records.version import ValidateRecord, WriteRecord
from kernelmill.report.gather import OpResults, VersionResults
from kernelmill.report.summarise import summarise
from kernelmill.spec.binding import BATCH
from kernelmill.spec.inputs import FloatRange


@dataclass(frozen=True)
class Selection:
    results: OpResults
    returns: Returns
    behaviour: Behaviour
    routes: list[dict[str, Any]]  # the fields of runtime.routes.Route
    kernels: dict[str, VersionResults]  # by module
    most_elements: int  # in one input
    has_doubts: bool = False  # in any of the op's times: a loser may have lost by one

    @property
    def needs_torchs_numbers(self) -> bool:
        """Whether it is random, and a kernel's draws could not be repeated for a call that needs gradients."""
        return bool(self.behaviour.random) and self.behaviour.has_many_answers and not self.behaviour.is_mask

    @property
    def is_seeded(self) -> bool:
        return self.behaviour.random == "seeded" or self.behaviour.is_mask


def select_from(results: OpResults, study: Callable[[SpecRecord], Behaviour]) -> Selection:
    """Raises UsageError if the op has nothing to export."""
    summary, spec = summarise(results), results.plan.spec
    if summary.state != "end":
        raise UsageError(f"it is at `{summary.state}`: {summary.error or summary.missing}")
    assert results.selection
    field = {
        name: version for name in results.selection.ranking if _needs_only_triton(version := results.versions[name])
    }
    eager = results.baselines.timings.get("eager", {}) if results.baselines else {}
    routes: list[dict[str, Any]] = []
    modules: dict[str, str] = {}
    floats = [name for name, given in spec.scalars.items() if isinstance(given, FloatRange)]  # they choose no route
    for index, case in enumerate(spec.workload_cases):
        if not (costs := {name: version.costs[index] for name, version in field.items() if index in version.costs}):
            continue
        best = front_among(costs, results.selection.leaders)[0]
        benchmark = field[best].benchmark
        assert benchmark
        routes.append(
            {
                "sizes": case.axes | ({BATCH: math.prod(case.batch)} if spec.batched else {}),
                "dtype": case.dtype,
                "scalars": {name: value for name, value in case.scalars.items() if name not in floats},
                "version": best,
                "module": modules.setdefault(best, identifier(best, ["reference", *modules.values()])),
                "config": benchmark.configs.get(index),
                "beats_torch": index not in eager or costs[best].beats(cost_of(eager[index])),
                "keeps_scratch": bool(field[best].summary.scratch),
            }
        )
    if not routes:
        raise UsageError("no version that needs only torch and Triton was judged on a workload")
    tried = SpecRecord.read(results.plan.records["spec"])
    assert tried.returns
    in_workloads = [math.prod(shape) for case in spec.workload_cases for shape in spec.shapes(case).values()]
    most = max(min(_most_judged(field[name]) for name in modules), *in_workloads)
    kernels = {module: field[name] for name, module in modules.items()}
    return Selection(results, tried.returns, study(tried), routes, kernels, most, summary.has_doubts)


def _needs_only_triton(version: VersionResults) -> bool:
    written, source = version.records["write"], version.source.encode()
    assert isinstance(written, WriteRecord)
    return not needs_more_than_triton(source, written.requires)


def _most_judged(version: VersionResults) -> int:
    judged = version.records["validate"]
    assert isinstance(judged, ValidateRecord) and judged.coverage
    return judged.coverage.most_elements
