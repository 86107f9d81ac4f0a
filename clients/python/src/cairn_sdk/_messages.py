"""What the generated messages are built on."""

from datetime import timedelta
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer
from pydantic.alias_generators import to_camel

Duration = Annotated[
    timedelta,
    BeforeValidator(lambda value: timedelta(seconds=float(value[:-1])) if isinstance(value, str) else value),
    PlainSerializer(lambda value: f"{value.total_seconds():f}s", when_used="json"),
]


class OpenEnum(StrEnum):
    """A value that a newer server has added is read as `UNSPECIFIED`."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        return next(iter(cls))


class Message(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        protected_namespaces=(),
        ser_json_bytes="base64",
        val_json_bytes="base64",
        defer_build=True,
    )


Response = TypeVar("Response", bound=Message)


class Request(Message):
    rpc: ClassVar[tuple[str, Any]]
    """The RPC's path, and the class of its response."""


class Call(Request, Generic[Response]):
    """The request of an RPC that has one response."""


class Stream(Request, Generic[Response]):
    """A request of an RPC that streams."""
