"""Turns a spec's bytes into plain values, and remembers the line of each.

PyYAML parses, but its guesses at types are not used: they make `1e-5` text, `no` false and `010` eight. Here a word
is read by its place in the spec.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from kernelmill.spec import limits
from kernelmill.spec.model import Place
from kernelmill.spec.words import CONSTANTS, SWITCHES, is_numeral, number_in

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_TEXT_KEYS = ("op", "reference", "where", "batch_axes", "mutates", "baselines", "allow_torch", "versions")
_LONGEST_NUMERAL = 100
_TOO_DEEP = f"nested deeper than the limit of {limits.NESTING} levels"

# What a line that does not parse may look like, and the fix.
_SLIPS = (
    (r"^ *\t", "this line is indented with a tab: use spaces"),
    (r"^\s*```", "this line is Markdown's fence: remove it"),
    (r"^(<{7}|={7}|>{7})", "this line is left from a merge: resolve the conflict"),
    (r"^\s*\w+:[^\s:]", "put a space after the colon"),
    (r"^\s*\w+\s*=", "write `key: value`, with a colon"),
)


class Unreadable(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class _Node:
    event: Any
    children: list["_Node"] = field(default_factory=list)  # of a mapping: keys and values in turn
    size: int = 1
    height: int = 0

    @property
    def line(self) -> int:
        return int(self.event.start_mark.line) + 1


class Document:
    """Raises Unreadable."""

    def __init__(self, data: bytes) -> None:
        self._lines: dict[Place, int] = {}
        root = _parse(_decode(data))
        if not (root and isinstance(root.event, yaml.MappingStartEvent)):
            raise Unreadable(1, "a spec is a mapping with the keys op, inputs, dtypes and workloads")
        self._lines[()] = root.line
        self.content: dict[str, Any] = self._value(root, ())

    def line_of(self, place: Place) -> int:
        """The line of the deepest part of `place` that the file has."""
        return self._lines.get(place) or self.line_of(place[:-1])

    def _value(self, node: _Node, place: Place) -> Any:
        if isinstance(node.event, yaml.ScalarEvent):
            try:
                return _scalar(node.event, place)
            except ValueError as error:
                raise Unreadable(node.line, str(error)) from None
        if isinstance(node.event, yaml.SequenceStartEvent):
            self._lines.update({(*place, at): item.line for at, item in enumerate(node.children)})
            return [self._value(item, (*place, at)) for at, item in enumerate(node.children)]
        entries = _entries(node)
        self._lines.update({(*place, name): key.line for name, (key, _) in entries.items()})
        return {name: self._value(value, (*place, name)) for name, (_, value) in entries.items()}


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))  # YAML tells UTF-8, 16 and 32 apart as JSON does
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Unreadable(line, f"not {error.encoding.upper()} text: save the file as UTF-8") from None
    lines = [line.rstrip(" \t") for line in re.split(r"\r\n?|\n", text.replace("\N{NO-BREAK SPACE}", " "))]
    for number, content in enumerate(lines, 1):
        if found := yaml.reader.Reader.NON_PRINTABLE.search(content):
            raise Unreadable(number, f"remove the control character {found[0]!r} in column {found.start() + 1}")
    return "\n".join(lines)


def _parse(text: str) -> _Node | None:
    try:
        return _compose(yaml.parse(text, _PARSER))
    except UnicodeDecodeError:
        raise Unreadable(1, "a tag (a word that begins with !) holds a % that is not UTF-8: remove the tag") from None
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        at, began = (mark.line + 1 if mark else 1 for mark in (error.problem_mark, error.context_mark))
        for number in at, at - 1, began:
            for pattern, fix in _SLIPS if 0 < number <= len(lines) else ():
                if re.search(pattern, lines[number - 1]):
                    raise Unreadable(number, fix) from None
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and meets a limit of its own first
            raise Unreadable(at, _TOO_DEEP) from None
        context = f" ({error.context} on line {began})" if error.context_mark else ""
        fix = "check the indentation and the brackets, and quote text that holds : or #"
        raise Unreadable(min(at, len(lines)), f"{error.problem}{context}: {fix}") from None


def _compose(events: Iterator[Any]) -> _Node | None:
    """Stops at the first event past a limit. An alias shares its anchor's node, but counts as a copy."""
    top = _Node(None)
    unclosed, anchors, values = [top], dict[str, _Node](), 0
    for event in events:
        node = _Node(event)
        line = node.line
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise Unreadable(line, f"*{event.anchor} refers to nothing: &{event.anchor} has to be complete first")
            node = anchors[event.anchor]
        elif isinstance(event, yaml.CollectionEndEvent):
            node = unclosed.pop()
        elif not isinstance(event, yaml.NodeEvent):
            continue
        values += 0 if isinstance(event, yaml.CollectionEndEvent) else node.size
        if values > limits.VALUES:
            raise Unreadable(line, f"past the limit of {limits.VALUES:,} values, with each alias written out")
        if isinstance(event, yaml.CollectionStartEvent):
            node.height = 1
        if len(unclosed) - 1 + node.height > limits.NESTING:
            raise Unreadable(line, _TOO_DEEP)
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append(node)
            continue
        if node.event.anchor and not isinstance(event, yaml.AliasEvent):
            anchors[node.event.anchor] = node
        parent = unclosed[-1]
        parent.children.append(node)
        parent.size, parent.height = parent.size + node.size, max(parent.height, node.height + 1)
    documents = [node for node in top.children if getattr(node.event, "value", None) != ""]
    if documents[1:]:
        raise Unreadable(documents[1].line, "a second document begins after ---: a file holds one spec")
    return documents[0] if documents else None


def _entries(mapping: _Node) -> dict[str, tuple[_Node, _Node]]:
    """A key is always text. Those that `<<` merges come first, and give way to the mapping's own."""
    own: dict[str, tuple[_Node, _Node]] = {}
    for key, value in zip(mapping.children[::2], mapping.children[1::2], strict=True):
        if not isinstance(key.event, yaml.ScalarEvent):
            raise Unreadable(key.line, "a key has to be a name, not a list or a mapping: look for a doubled bracket")
        if (name := key.event.value) in own:
            raise Unreadable(key.line, f'"{name}" is given twice, first on line {own[name][0].line}: keep one of them')
        own[name] = key, value
    if "<<" not in own or own["<<"][0].event.style:
        return own
    key, value = own.pop("<<")
    merged: dict[str, tuple[_Node, _Node]] = {}
    for source in reversed(value.children if isinstance(value.event, yaml.SequenceStartEvent) else [value]):
        if not isinstance(source.event, yaml.MappingStartEvent):
            raise Unreadable(key.line, "<< merges a mapping, or a list of them")
        merged |= _entries(source)
    return merged | own


def _scalar(event: yaml.ScalarEvent, place: Place) -> Any:
    text, is_bare, tag = event.value, not event.style, (event.tag or "").removeprefix(_TAG)
    match place:
        case ("where", _) | ("flops" | "bytes",) | ("inputs", _, "shape", _) | ("inputs", _, "values", "index"):
            if len(text) > limits.EXPRESSION_CHARACTERS:
                raise ValueError(
                    f"an expression of {len(text):,} characters is past the limit of {limits.EXPRESSION_CHARACTERS}"
                )
    if tag == "str":
        return text
    if tag in ("int", "float") and is_numeral(text):
        return float(_number(text)) if tag == "float" else _number(text)
    if tag:
        raise ValueError(f"a spec takes no tag such as {str(event.tag).replace(_TAG, '!!')}: remove it")
    if place[0] in _TEXT_KEYS and (len(place) > 1 or place == ("op",)):
        return text
    if is_numeral(text.strip()):
        return _number(text.strip())
    switch = SWITCHES.get(text.lower())
    match place:
        case ("inputs", _, "keyword"):
            return (SWITCHES | {"true": True, "false": False}).get(text.lower(), text)
        case ("inputs", _) | ("inputs", _, int() | "value" | "choice", *_) if is_bare and switch is not None:
            raise ValueError(
                f'{text} could be a truth value or text: write {str(switch).lower()}, or "{text}" in quotes'
            )
    return CONSTANTS.get(text, text) if is_bare else text


def _number(numeral: str) -> int | float:
    if len(numeral) <= _LONGEST_NUMERAL:
        number = number_in(numeral)
        if abs(number) <= limits.NUMBER or (isinstance(number, float) and abs(number) != float("inf")):
            return number
    raise ValueError(f"the number {numeral:.40} is past the limit of 64 bits")
