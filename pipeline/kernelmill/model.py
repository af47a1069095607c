"""The base of every data model."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainSerializer

from kernelmill.failures import Failure, printable

Printable = Annotated[str, AfterValidator(printable)]  # for text that comes from the user's code
StoredFailure = Annotated[Failure, PlainSerializer(Failure.as_json, when_used="json")]


class Model(BaseModel):
    """Immutable, and an unknown key is an error. Validators are built on first use, which keeps start-up short."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, ser_json_inf_nan="constants")
