"""Any record that can be made comes back from its file as it was. Specs: see spec/test_properties.py."""

import functools
from datetime import UTC, datetime
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, JsonValue, ValidationError

from kernelmill.failures import KINDS as CODES
from kernelmill.failures import Failure
from kernelmill.records.conversation import Conversation
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.night import Night, OpNight
from kernelmill.records.op import BaselinesRecord, SelectRecord
from kernelmill.records.summary import Summary
from kernelmill.records.version import RECORD_OF, KeptCase
from spec.samples import VALUES, seeded

KINDS = [
    *RECORD_OF.values(),
    KeptCase,
    BaselinesRecord,
    SelectRecord,
    EnvironmentRecord,
    OpNight,
    Night,
    Summary,
    Conversation,
]
PLAIN = {
    JsonValue: VALUES,
    float: st.floats(min_value=0, exclude_min=True),
    Failure: st.builds(
        Failure, st.sampled_from(list(CODES)), st.text(), got=st.floats(allow_nan=False), expected=st.integers()
    ),
    datetime: st.datetimes(timezones=st.just(UTC)),
}


@functools.cache
def instances(kind, is_backward=False):
    """A record's `backward` may be of its own kind, and then has none itself."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind in PLAIN:
        return PLAIN[kind]
    if origin is Annotated:
        return instances(parts[0])
    if origin in (Union, UnionType):
        return st.one_of(instances(part, is_backward) for part in parts)
    if origin is list:
        return st.lists(instances(parts[0]), min_size=1, max_size=2)
    if origin is dict:
        return st.dictionaries(*map(instances, parts), min_size=1, max_size=1)
    if origin is None and issubclass(kind, BaseModel):
        fields = {
            name: instances(field.annotation, name == "backward")
            for name, field in kind.model_fields.items()
            if not (is_backward and name == "backward")
        }
        required = {name: fields.pop(name) for name, field in kind.model_fields.items() if field.is_required()}
        return st.fixed_dictionaries(required, optional=fields).map(lambda given: made(kind, given)).filter(bool)
    return st.from_type(kind)


def made(kind, fields):
    try:
        return kind(**fields)
    except ValidationError:  # such as a time for a version that did not pass
        return None


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@seeded(15)
@given(data=st.data())
def test_a_record_comes_back_as_it_was(kind, tmp_path, data):
    record = data.draw(instances(kind))
    record.write(tmp_path / "record.json")
    found = kind.read(tmp_path / "record.json")
    assert found.created == record.created
    # By their text, which tells 1 from 1.0 and finds NaN equal to itself.
    dates = {"created": True, "backward": {"created"}}
    assert repr(found.model_dump(exclude=dates)) == repr(record.model_dump(exclude=dates))
