"""Where each file goes. Paths are relative to the workspace, and take Snakemake's wildcards as well as names.

A record's path holds a hash of all that it depends on, so the record is current exactly when it exists. Folders
that belong to no op or version begin with an underscore, which no op's or version's name does.
"""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

RESULTS = Path("results")


@dataclass(frozen=True)
class Layout:
    device: str

    @property
    def results(self) -> Path:
        return RESULTS / self.device

    @property
    def reports(self) -> Path:
        return Path("reports", self.device)

    @property
    def journal(self) -> Path:
        return self.results / "log.jsonl"

    @property
    def stamp(self) -> Path:
        """Holds the key of what the reports show."""
        return self.results / "_reports" / "report.key"

    @property
    def last_environment(self) -> Path:
        """Holds the key of the environment that the reports show."""
        return self.results / "_reports" / "environment.key"

    @property
    def shown(self) -> Path:
        """Lists the settings in use, and those under which the reports show each op."""
        return self.results / "_reports" / "shown.json"

    @property
    def open_night(self) -> Path:
        """Holds the name of a nightly run that has not entered the history yet."""
        return self.results / "_reports" / "open_night"

    @property
    def packed_ir(self) -> Path:
        """Spares the HTML report compressing again what it has shown before."""
        return self.results / "_reports" / "packed_ir.json"

    @property
    def conversation(self) -> Path:
        """Where the MCP server stands."""
        return self.results / "_mcp" / "state.json"

    @property
    def history(self) -> Path:
        return self.reports / "history"

    @property
    def lessons(self) -> Path:
        return self.reports / "lessons"

    @property
    def nightly_md(self) -> Path:
        return self.reports / "nightly.md"

    @property
    def summary_json(self) -> Path:
        return self.reports / "summary.json"

    @property
    def summary_md(self) -> Path:
        return self.reports / "summary.md"

    @property
    def results_csv(self) -> Path:
        return self.reports / "results.csv"

    @property
    def portability_md(self) -> Path:
        return self.reports / "portability.md"

    @property
    def report_html(self) -> Path:
        return self.reports / "report.html"

    @property
    def pictures(self) -> Path:
        return self.reports / "pictures"

    def picture(self, kind: str, op: str | None = None) -> Path:
        return self.pictures / (f"{op}.{kind}.svg" if op else f"{kind}.svg")

    def saved_tuning(self, op: str, version: str) -> Path:
        return self.reports / "tuning" / op / f"{quote(version, safe='')}.json"

    def op_log(self, op: str) -> Path:
        return self.reports / f"triton_{op}_log.md"

    def environment(self, key: str) -> Path:
        return self.results / "_environment" / key / "environment.json"

    def op_folder(self, op: str) -> Path:
        return self.results / op / "_op"

    def version_folder(self, op: str, version: str) -> Path:
        return self.results / op / version

    def op_record(self, op: str, key: str, stage: str) -> Path:
        return self.op_folder(op) / key / f"{stage}.json"

    def version_record(self, op: str, version: str, key: str, stage: str) -> Path:
        return self.version_folder(op, version) / key / f"{stage}.json"

    def quick(self, op: str) -> Path:
        """Holds the repro script of the last `check --quick` that failed."""
        return self.results / op / "_quick"

    def exported(self, op: str, stage: str) -> Path:
        """Where the op's exported code is judged, or timed."""
        return self.results / "_export" / "ops" / op / stage

    def home_gpu(self, op: str) -> Path:
        """Holds the UUID of the GPU that times the op, on a host with several."""
        return self.results / op / "_card"

    def calls(self, op: str) -> Path:
        """The journal's lines for the MCP calls that concern the op."""
        return self.results / op / "_calls.jsonl"

    def kept_cases(self, op: str) -> Path:
        return self.results / op / "_failed_cases"


def targets_of(record: Path) -> Path:
    """Beside any record of the version. It is made on request, and is no part of the version's verdict."""
    return record.with_name("targets.json")


def log_of(record: Path) -> Path:
    return record.with_suffix(".log")


def fault_of(record: Path) -> Path:
    """Stands in for a record whose job failed, and says why."""
    return record.with_suffix(".fault")
