"""Whether nightly runs stay quiet while nothing changes, and speak up when something does.

    python benchmarks/alarms.py [--nights 5]

Run it from the checkout; it uses the GPU if there is one. The workspace holds vector_add and one more version of it.
After the first night and the unchanged ones, that version is given 10% more work, and v1 loses its last element.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from padded_add import padded_add
from workspaces import kernelmill, platform_of, summary_of, with_ops

from kernelmill.records.night import Change, Night

REGRESSED = 3  # the exit status


def night(workspace: Path, label: str) -> list[Change]:
    seconds, _ = kernelmill(workspace, "run", "--nightly", statuses=(0, REGRESSED))
    record = Night.read(max(workspace.glob("reports/*/history/*/_night.json")))
    changes = record.changes.get("vector_add", [])
    print(f"{label}: {len(changes)} findings, exit status {record.exit_status}, {seconds:.0f} s")
    for change in changes:
        print(f"  {change.kind}, {change.version}: {change.what} Changed: {', '.join(change.causes) or 'nothing'}")
    return changes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nights", type=int, default=5, help="unchanged ones")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        workspace = with_ops(Path(scratch), ["vector_add"])
        slowed, broken = (workspace / "specs" / "vector_add" / name for name in ("padded.py", "v1.py"))
        slowed.write_text(padded_add(1))
        night(workspace, "first night")
        print(platform_of(summary_of(workspace)))
        false_alarms = [change for at in range(args.nights) for change in night(workspace, f"unchanged {at + 1}")]
        slowed.write_text(padded_add(1.1))
        broken.write_text(broken.read_text().replace("offs < N", "offs < N - 1"))
        found = {(change.kind, change.version) for change in night(workspace, "changed") if change.is_regression}
    return int(bool(false_alarms) or found != {("slower", slowed.stem), ("wrong", broken.stem)})


if __name__ == "__main__":
    sys.exit(main())
