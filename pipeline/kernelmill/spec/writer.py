"""Writes a spec as YAML that document.py reads back as the same values."""

from collections.abc import Mapping
from typing import Any

import yaml

from kernelmill.spec.words import CONSTANTS, SWITCHES, is_numeral

_TEXT = "tag:yaml.org,2002:str"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Each line is dumped by itself, so their anchors would clash."""
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        needs_quotes = text in CONSTANTS or text.lower() in SWITCHES or "\n" in text
        return self.represent_scalar(_TEXT, text, style='"' if needs_quotes else None)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """A numeral is a number even in quotes, so text that looks like one gets its tag."""
        if kind is yaml.ScalarNode and is_numeral(value.strip()):
            tag = super().resolve(kind, value, (True, False))
            return None if tag == _TEXT else tag
        return super().resolve(kind, value, implicit)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(content: Mapping[str, Any]) -> str:
    """A line for each input, axis and workload."""
    lines = []
    for key, value in content.items():
        if isinstance(value, dict) and value:
            lines += [f"{key}:", *(f"  {inline(name)}: {inline(entry)}" for name, entry in value.items())]
        elif key == "workloads":
            lines += [f"{key}:", *(f"  - {inline(entry)}" for entry in value)]
        else:
            lines.append(f"{key}: {inline(value)}")
    return "\n".join(lines) + "\n"


def inline(value: Any) -> str:
    return str(yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=2**30).strip()[1:-1])
