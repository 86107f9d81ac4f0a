"""How a run's requests are answered: by a callback, or by a function that is a tool."""

import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any, cast

from pydantic import TypeAdapter, validate_call
from pydantic_core import to_json

from .types import Answer, ClientTool, Decision, Request

Verdict = Answer | bool | str | None
"""True allows and False denies. Text is the reply to a question. None leaves the request for somebody else."""
RequestHandler = Callable[[Request], Verdict | Awaitable[Verdict]]


def allow(*, for_run: bool = False) -> Answer:
    """With `for_run`, the same is not asked again in this run."""
    return Answer(decision=Decision.ALLOW_FOR_RUN if for_run else Decision.ALLOW)


def deny(message: str = "") -> Answer:
    """The agent reads the message."""
    return Answer(decision=Decision.DENY, text=message)


def as_answer(verdict: Answer | bool | str) -> Answer:
    match verdict:
        case Answer():
            return verdict
        case bool():
            return allow() if verdict else deny()
        case str():
            return Answer(decision=Decision.REPLY, text=verdict)
    raise TypeError(f"an answer is True, False, text, allow() or deny(), and not {verdict!r}")


class Tool:
    """A function whose name, docstring and annotations describe it to the model."""

    def __init__(self, function: Callable[..., Any]) -> None:
        schema = json.dumps(TypeAdapter(cast(Any, function)).json_schema())
        self.described = ClientTool(
            name=function.__name__, description=inspect.getdoc(function) or "", input_schema=schema
        )
        self._checked = validate_call(function)

    def call(self, arguments: str) -> object:
        return self._checked(**json.loads(arguments))


def as_result(value: object) -> Answer:
    return as_answer(value if isinstance(value, str) else to_json(value).decode())
