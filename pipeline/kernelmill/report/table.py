"""results.csv: a row for each version or baseline on each workload."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from kernelmill.benchmark.phrases import sizes
from kernelmill.records.summary import OpSummary, Summary, TimeSummary, WorkloadSummary

_TIME = ("median_us", "low_us", "high_us", "samples", "host_us", "timer")
_COLUMNS = (
    "device", "op", "workload", "dtype", "kind", "name", "verdict", "best", *_TIME, "doubts", "floor_us", "vs_eager",
    "traffic", "config", "note", "pass", "peak_bytes",
)  # fmt: skip
_FORMULA_SIGNS = ("=", "+", "-", "@")


def results_csv(summary: Summary) -> str:
    """The columns after the fixed ones hold the axes and scalar choices, each under `axis:` and its name."""
    rows = [
        {"device": summary.device, "op": name, "pass": passes, **row}
        for name, whole in summary.ops.items()
        for passes, op in (("forward", whole), ("forward and backward", whole.with_backward))
        if op
        for workload in op.workloads
        for row in _rows(op, workload)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(
        text, dict.fromkeys([*_COLUMNS, *(key for row in rows for key in row)]), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _rows(op: OpSummary, workload: WorkloadSummary) -> Iterator[dict[str, Any]]:
    common = {
        "workload": sizes(workload.axes | workload.layouts | workload.values),
        "dtype": workload.dtype,
        "floor_us": workload.floor_us,
    }
    common |= {f"axis:{name}": value for name, value in workload.axes.items()}  # type: ignore[misc]
    for name, version in op.versions.items():
        yield {
            **common,
            **_time(workload, workload.versions_times.get(name)),
            "kind": "version",
            "name": name,
            "verdict": version.verdict,
            "best": name == workload.best,
            "traffic": workload.versions_traffic.get(name),
            "config": sizes(workload.versions_configs.get(name, {})),
            "note": version.note,
            "peak_bytes": workload.peak_bytes.get(name),
        }
    for name, time in workload.baselines_times.items():
        yield {
            **common,
            **_time(workload, time),
            "kind": "baseline",
            "name": name,
            "peak_bytes": workload.peak_bytes.get(name),
        }


def _time(workload: WorkloadSummary, time: TimeSummary | None) -> dict[str, Any]:
    if not time:
        return {}
    eager = workload.baselines_us.get("eager")
    speedup = eager and round(eager / time.median_us, 3)
    return time.model_dump(include=set(_TIME)) | {"doubts": " ".join(time.doubts), "vs_eager": speedup}


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, also after spaces that it trims."""
    if not isinstance(value, str):
        return value
    text = value.replace("\r\n", "\n").replace("\r", "\n")  # some Pythons leave a lone \r unquoted, and it ends the row
    return f"'{text}" if text.startswith("\t") or text.lstrip().startswith(_FORMULA_SIGNS) else text
