"""What the MCP server stores: where it stands, and each call."""

import contextlib
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import JsonValue, ValidationError

from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.records.op import State


class Derivation(Model):
    """The code that an op's spec was made from."""

    reference_code: str | None = None  # None: the spec is the catalogue's
    examples: list[str] = []
    digest: str  # of the spec's files, which are the server's to change only while they are as it wrote them


class Tests(Model):
    """What versions are also tried with, where the op's spec is not the server's to change."""

    reference_code: str
    example: str | None = None


class Conversation(Record):
    op: str | None = None
    state: State = "start"
    version: str | None = None  # the one written or evaluated last
    example: str | None = None  # the last test_input_code, while the op has no spec
    derivations: dict[str, Derivation] = {}  # by op
    tests: dict[str, Tests] = {}  # by op


class ToolCall(Model):
    """A line of the journal."""

    time: datetime
    stage: Literal["mcp"] = "mcp"
    tool: str
    op: str | None
    version: str | None
    state_before: State
    state_after: State
    arguments: dict[str, JsonValue]
    result: str
    seconds: float

    @classmethod
    def read_all(cls, path: Path) -> list[Self]:
        calls = []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with contextlib.suppress(ValidationError):  # a crash may have cut the last one short
                calls.append(cls.model_validate_json(line))
        return calls
