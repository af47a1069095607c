"""Which settings a device has been run with, and under which of them the reports show each op.

Results are kept by setting. A run on a part of the workspace with unusual settings must not blank the rest of the
summary, and must not make the usual settings' results look outdated.
"""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from kernelmill.errors import DamagedRecord, SpecError
from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import OpPlan, Plan, plan_op, plan_workspace


class Variant(Model):
    """Settings, as far as results depend on them."""

    words: str  # how they differ from the defaults, such as "seed=5"
    machine: str  # a hash of the rest: the hardware and the software


class _Shown(Record):
    variants: dict[str, Variant] = {}  # by key; of those with the same words, only the latest
    ops: dict[str, str] = {}  # the key that each is shown under


def choose_shown(plan: Plan, variant: Variant, whole: Collection[str] = (), version: str | None = None) -> None:
    """Before a run that judges the `whole` of some ops, or just one `version`, named as OP/NAME.

    An op stays under the settings that it was shown under, unless the run's own will have as many verdicts for it.
    """
    key, before = plan.environment.parent.name, _read(plan.layout)
    variants = {other: known for other, known in before.variants.items() if known.words != variant.words}
    variants[key] = variant
    shown = dict.fromkeys(plan.ops, key)
    for name, op in plan.ops.items():
        earlier = before.ops.get(name, key)
        if (
            name not in whole
            and earlier != key
            and earlier in variants
            and variants[earlier].machine == variant.machine
        ):
            coming = {each.name for each in op.versions if f"{name}/{each.name}" == version}
            with contextlib.suppress(SpecError):
                if len(_judged(plan_op(plan.layout, earlier, name))) > len(_judged(op) | coming):
                    shown[name] = earlier
    if (variants, shown) != (before.variants, before.ops):
        _Shown(variants=variants, ops=shown).write(plan.layout.shown)


def shown_plan(device: str, key: str) -> Plan:
    """What the reports show after a run with that key."""
    shown = _read(Layout(device))
    if shown.ops and key not in shown.ops.values():
        key = max(sorted(set(shown.ops.values())), key=list(shown.ops.values()).count)
    plan = plan_workspace(device, key)
    others = {op: other for op, other in shown.ops.items() if other != key and op in plan.ops}
    return replace(
        plan,
        ops=plan.ops | {op: plan_op(plan.layout, other, op) for op, other in others.items()},
        other_settings={op: shown.variants[other].words or "the defaults" for op, other in others.items()},
    )


def keys_in_use(layout: Layout) -> set[str]:
    """Of the last run, of the default settings, and of all other settings used with the same software."""
    last, variants = layout.last_environment.read_text(), _read(layout).variants
    machine = variants[last].machine if last in variants else None
    return {last, *(key for key, variant in variants.items() if variant.machine == machine or not variant.words)}


def _judged(op: OpPlan) -> set[str]:
    return {version.name for version in op.versions if version.records["benchmark"].exists()}


def _read(layout: Layout) -> _Shown:
    with contextlib.suppress(DamagedRecord):
        return _Shown.read_if_present(layout.shown) or _Shown()
    return _Shown()
