"""Writes the Python files of a derived op."""

from pathlib import Path
from typing import Any

from kernelmill.authoring.derive.draft import Draft
from kernelmill.templating import templates_in


def render(template: str, draft: Draft, **more: Any) -> str:
    pages = templates_in(Path(__file__).with_name("templates"))
    pages.filters["repr"] = repr
    axes, tensors = draft.axes, draft.call.tensors
    order = list(dict.fromkeys(axes.knobs.values()))  # as the program's function takes them
    return pages.get_template(template).render(
        program=draft.program,
        knobs=axes.knobs,
        inputs=list(draft.call.inputs),
        device=f"{next(iter(tensors))}.device",
        given_sizes=[f'axes["{axis}"]' for axis in order],
        read_sizes=["{}.shape[{}]".format(*axes.homes[axis]) for axis in order],
        made={name: str(tensors[name].dtype) == f"torch.{draft.dtype}" for name in draft.made},
        **more,
    )
