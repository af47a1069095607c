"""A run, as the Snakemake that the user started sees it: what it has to make, how it begins and how it ends."""

import atexit
import contextlib
import difflib
import os
import sys
from collections.abc import Mapping
from typing import Any

from kernelmill.errors import KernelmillError, UsageError
from kernelmill.execution.host import INTERPRETER, Gpu, why_not_shared
from kernelmill.records.night import Night
from kernelmill.records.summary import Summary
from kernelmill.report.night import close_night, name_of_night, open_night
from kernelmill.report.render import render_reports, reports_are_current
from kernelmill.report.terminal import closing_table, night_in_words
from kernelmill.workflow.manifest import MANIFEST, Manifest, OpPaths
from kernelmill.workspace.container.binds import Container
from kernelmill.workspace.container.image import build, choose_image
from kernelmill.workspace.layout import Layout, targets_of
from kernelmill.workspace.plan import Plan, demand_workspace, plan_workspace
from kernelmill.workspace.repair import repair
from kernelmill.workspace.settings import read_options, settle, unusual
from kernelmill.workspace.shown import Variant, choose_shown, shown_plan
from kernelmill.workspace.tidy import tidy
from kernelmill.workspace.turn import take_turn

_INSIDE = ("APPTAINER_CONTAINER", "KERNELMILL_IMAGE")  # set if Snakemake itself is in a container


class Run:
    def __init__(
        self, config: Mapping[str, Any], gpu: Gpu | None, *, dry: bool, wants_container: bool, container_flags: str
    ) -> None:
        self._options, self._gpu = read_options(config), gpu
        demand_workspace()
        self._turn = None if dry else take_turn()  # first: what it waits for may change specs/ or build the image
        if self._turn:
            atexit.register(self._turn.close)  # other hosts wait until its claim is gone
        self._image, self._why_on_host = choose_image(self._options, gpu, demanded=wants_container)
        settings = settle(self._options, gpu, self._image.identity if self._image else None)
        self._night = name_of_night(Layout(settings.device)) if self._options.nightly else None
        self._settings = settings.model_copy(update={"night": self._night})
        self.plan = plan_workspace(self._settings.device, self._settings.key)
        self._chosen = self._choose()
        self._ops = {name: op for name, op in self.plan.ops.items() if name in self._chosen}
        self._closed_night: Night | None = None
        self.manifest = Manifest(
            settings=self._settings,
            container=self._image and Container.of(self._image.path, container_flags),
            ops={name: OpPaths.of(op) for name, op in self._ops.items()},
        )
        if not dry:
            self._tidy()
        # Reports have fixed names, so a stamp says whether they are current. Without it Snakemake looks further.
        self.stamp = self.plan.layout.stamp
        is_current = not self._night and reports_are_current(self._shown())
        if not (is_current and all(map(os.path.exists, self.records))):
            if dry:
                self.stamp = self.stamp.with_name("outdated")
            else:
                self.stamp.unlink(missing_ok=True)

    @property
    def records(self) -> list[str]:
        """Every one, not just the last of each chain, so that one that was deleted is made again."""
        paths = [self.plan.environment, *(path for op in self._ops.values() for path in op.all_records)]
        if self._options.targets:
            paths += [targets_of(path) for path in paths if path.name == "write.json"]
        paths += [self.plan.comparison(op, self._night) for op in self._ops] if self._night else []
        return [str(path) for path in paths]

    @property
    def demands(self) -> list[str]:
        """The ops that could fail the run although all their jobs succeed."""
        return self._chosen if self._options.strict else [name for name in self._chosen if name in self.plan.broken]

    def begin(self, *, on_cluster: bool) -> None:
        """Once it is certain that jobs will run."""
        if on_cluster and not self._gpu and not (self._options.device or "").startswith(("nvidia", "cpu")):
            raise UsageError(
                "this host has no GPU to learn the nodes' from: name it, as in --config device=nvidia-h200, "
                f"or give device={INTERPRETER}"
            )
        if not on_cluster and self._settings.kind == "cuda" and self._gpu and (why := why_not_shared(self._gpu)):
            raise UsageError(why)
        if self._image:
            build(self._image)
        elif not any(name in os.environ for name in _INSIDE):
            _say(f"running on the host, not in a container ({self._why_on_host})")

    def finish(self, *, succeeded: bool, interrupted: bool) -> int | None:
        """The exit status, if it is not Snakemake's own."""
        if not succeeded:
            with contextlib.suppress(KernelmillError, OSError):  # the error that led here is the one to show
                render_reports(self._shown(), draw=not interrupted)
        if not self._night or interrupted:
            return None
        threshold = self._settings.threshold_percent
        self._closed_night = close_night(self.plan, self._night, self._chosen, threshold, succeeded=succeeded)
        return self._closed_night.exit_status or None

    def closing_words(self) -> str:
        layout, parts = self.plan.layout, []
        with contextlib.suppress(KernelmillError):
            if layout.stamp.exists() and (summary := Summary.read_if_present(layout.summary_json)):
                parts.append(closing_table(summary, self._chosen))
        if self._closed_night:
            parts.append(night_in_words(self._closed_night, layout))
        return "\n\n".join(parts)

    def _tidy(self) -> None:
        for path in repair(self.plan, self._night):
            _say(f"{path} was damaged, and is made again")
        for op in self._ops.values():
            for line in tidy(self.plan.layout, op, op.versions, self._options):
                _say(line)
        choose_shown(self.plan, Variant(words=unusual(self._options), machine=self._settings.machine), self._chosen)
        if self._night:
            open_night(self.plan, self._night)
        self.manifest.write(MANIFEST)

    def _shown(self) -> Plan:
        return shown_plan(self._settings.device, self._settings.key)

    def _choose(self) -> list[str]:
        known = sorted([*self.plan.ops, *self.plan.broken])
        wanted = self._options.ops
        for name in wanted or ():
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1) or known or ["none"]
                raise UsageError(f'--config ops names "{name}", which is not in specs/; it has {", ".join(close)}')
        return wanted or known


def _say(message: str) -> None:
    print(f"kernelmill: {message}", file=sys.stderr, flush=True)
