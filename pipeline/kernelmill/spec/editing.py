"""Adds workloads to a spec's text, and leaves every other byte of it as it is."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from kernelmill.spec.document import Document, Unreadable
from kernelmill.spec.writer import inline


def with_workloads(data: bytes, workloads: Sequence[Mapping[str, Any]]) -> bytes | None:
    """After the last one. None if the list is written in a way that takes no more, as with an alias."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding)
    try:
        root: Any = yaml.compose(text, yaml.SafeLoader)
        listed = next(value for key, value in root.value if key.value == "workloads")
        last = listed.value[-1]
        while not (listed.flow_style or isinstance(last, yaml.ScalarNode) or last.flow_style):
            last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
        at, newline = last.end_mark.index, "\r\n" if "\r\n" in text else "\n"
        if listed.flow_style:
            added = "".join(f", {inline(workload)}" for workload in workloads)
        else:
            at += len(text[at:].partition(newline)[0])
            dash = text.rindex("-", 0, listed.value[0].start_mark.index)
            indent = text[text.rindex("\n", 0, dash) + 1 : dash]
            added = "".join(f"{newline}{indent}- {inline(workload)}" for workload in workloads)
        edited, before = (text[:at] + added + text[at:]).encode(encoding), Document(data).content
        is_right = Document(edited).content == before | {"workloads": [*before["workloads"], *workloads]}
    except (yaml.YAMLError, Unreadable, StopIteration, ValueError):
        return None
    return edited if is_right else None
