"""Before an op is judged, removes the records that are to be made again."""

from collections.abc import Iterator, Sequence

from kernelmill.workspace.layout import Layout, fault_of, targets_of
from kernelmill.workspace.plan import OpPlan, VersionPlan
from kernelmill.workspace.retry import retry_transient
from kernelmill.workspace.settings import Options


def tidy(layout: Layout, op: OpPlan, versions: Sequence[VersionPlan], options: Options) -> Iterator[str]:
    """Gives what the user should hear of it."""
    for name in retry_transient(op, versions):
        yield f"{op.name} {name} is tried once more, in case the machine was to blame"
    for version in versions:
        if options.retune and "tune" in version.records:
            layout.saved_tuning(op.name, version.name).unlink(missing_ok=True)
            version.records["tune"].unlink(missing_ok=True)
        # No job would try it again, so its error would stay in the reports for good.
        if not options.targets and (fault := fault_of(targets_of(version.records["write"]))).exists():
            fault.unlink()
            layout.stamp.unlink(missing_ok=True)
