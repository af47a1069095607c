"""The JSON Schema of a spec, for editors. It checks each key by itself; only the loader sees how they fit together."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from kernelmill.files import digest
from kernelmill.spec.model import Spec
from kernelmill.spec.words import BYTES_OF, DTYPE_NAMES, DTYPE_PREFIXES, NUMERAL, SWITCHES

SCHEMA_FILE = "spec.schema.json"  # in the workspace's own folder
SCHEMA_COMMENT = f"# yaml-language-server: $schema=../../{SCHEMA_FILE}\n"

_FIRST_CHECKSUM = "kernelmill 3ff2154713c57155"  # of the schema of release 0.1, whose file does not state it


def _any_case(words: Any) -> str:
    """A schema's patterns have no flags."""
    return "|".join(
        "".join(f"[{char}{char.upper()}]" if char.isalpha() else f"[{char}]" for char in word) for word in words
    )


def _or_text(schema: JsonSchemaValue, pattern: str) -> JsonSchemaValue:
    return {"anyOf": [schema, {"type": "string", "pattern": f"^({pattern})$"}]}


class _AsWritten(GenerateJsonSchema):
    """Widens the models' types by the other spellings that the loader takes, in draft 7, which editors know best."""

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return _or_text(super().int_schema(schema), NUMERAL)

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return _or_text(super().float_schema(schema), NUMERAL)

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return _or_text(super().bool_schema(schema), _any_case([*SWITCHES, "true", "false"]))

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        """An editor takes `3` or `true` for something else, where the loader reads text."""
        return {"type": ["string", "number", "boolean"]}

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        listed = super().literal_schema(schema)
        if set(schema["expected"]) != BYTES_OF.keys():
            return listed
        return _or_text(listed, f"({_any_case(DTYPE_PREFIXES)})?({_any_case(DTYPE_NAMES)})")

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        found = super().tuple_schema(schema)
        found["items"] = found.pop("prefixItems")
        return found

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        members = super().tagged_union_schema(schema)["oneOf"]
        is_input = "<shape>" in schema["choices"]  # any value but a mapping stands for itself
        return {"anyOf": [*members, *[{"type": ["string", "number", "boolean", "array", "null"]}] * is_input]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def spec_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema(schema_generator=_AsWritten, ref_template="#/definitions/{model}")
    schema["definitions"] = schema.pop("$defs")
    for name, field in Spec.model_fields.items():
        if not field.is_required():  # a key with all its entries commented out
            given = schema["properties"][name]
            schema["properties"][name] = {"description": given.pop("description"), "anyOf": [given, {"type": "null"}]}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "title": "kernelmill spec"}


def schema_text() -> str:
    schema = spec_schema()
    return json.dumps(schema | {"$comment": _checksum(schema)}, indent=1) + "\n"


def is_edited(path: Path) -> bool:
    """Whether the file holds something else than a schema as kernelmill has written it."""
    try:
        schema = dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return False
    except (ValueError, TypeError):
        return True
    return bool(schema.pop("$comment", _FIRST_CHECKSUM) != _checksum(schema))


def _checksum(schema: dict[str, Any]) -> str:
    return f"kernelmill {digest(json.dumps(schema, sort_keys=True))}"
