"""Times each op of a package beside torch, called as its users will call it, and finds where it wins."""

import contextlib
from dataclasses import replace

from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import DamagedRecord
from kernelmill.export.fitting import Sample, fit
from kernelmill.export.package import Package
from kernelmill.export.selection import Selection
from kernelmill.export.staging import Staged
from kernelmill.records.survey import Point, SurveyRecord

POINTS = 210


def with_regions(package: Package, name: str, bench: Workbench) -> Selection:
    """Only a GPU has times. A seeded op has no choice, and one that needs torch's numbers has no kernel."""
    selection = package.ops[name]
    if bench.settings.kind != "cuda" or selection.is_seeded or selection.needs_torchs_numbers:
        return selection
    contenders = [
        {"training": training, "route": route}
        for training in (False, True)
        if (routes := selection.distinct_routes(training))
        for route in (None, *routes)
    ]
    points, regions = _survey(package, name, bench, contenders).points, {}
    for training in False, True:
        samples = [_sample(selection, each, contenders) for each in points if bool(each.case.backward) == training]
        for in_graph in (False, True) if selection.distinct_routes(training) else ():
            # An autotuner's first call waits for the GPU, so it must not come in a capture.
            counts_host = not in_graph or selection.is_autotuned
            regions[training, in_graph] = fit(samples, selection.distinct_routes(training), in_graph=not counts_host)
    return replace(selection, regions=regions)


def _survey(package: Package, name: str, bench: Workbench, contenders: list[dict[str, int | None]]) -> SurveyRecord:
    """Not again, if nothing behind it has changed."""
    staged = Staged(package, name, bench, "survey")
    with contextlib.suppress(DamagedRecord):
        if record := SurveyRecord.read_if_present(staged.record):
            return record
    passes = [[at for at, each in enumerate(contenders) if each["training"] == own] for own in (False, True)]
    answer = staged.engine.survey(staged.op, staged.write(contenders), passes[0], passes[1], POINTS)
    bench.progress(f"{name}: timed beside torch at {len(answer.value.points)} points")
    return staged.keep(answer)


def _sample(selection: Selection, point: Point, contenders: list[dict[str, int | None]]) -> Sample:
    times = {contenders[at]["route"]: glance for at, glance in point.times.items()}
    kernels = {route: glance for route, glance in times.items() if route is not None}
    return Sample(selection.features_at(point.case, point.strides), times[None], kernels, point.is_workload)
