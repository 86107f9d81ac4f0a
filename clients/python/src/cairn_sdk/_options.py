"""The options of one turn."""

import json
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from pydantic import TypeAdapter

from ._answers import RequestHandler, Tool
from .types import Attachment, Event, Mode, Submission


class Handlers(TypedDict, total=False):
    tools: Sequence[Callable[..., Any]]
    """Functions that the agent may call. They run in this process, while the run is being followed."""
    on_request: RequestHandler
    """Answers approvals, questions and plans. With it, the agent may ask questions."""
    on_event: Callable[[Event], object]


class Options(Handlers, total=False):
    model: str
    effort: str
    plan: bool
    """The agent proposes a plan as a request, and starts once that is allowed."""
    new_conversation: bool
    attachments: Sequence[str | os.PathLike[str] | Attachment]
    metadata: Mapping[str, str]
    run_id: str
    """Sending the same turn again under this id attaches to the same run, even from another process."""


def new_id() -> str:
    return secrets.token_hex(8)


def submission(prompt: str, output: type | None, options: Options) -> Submission:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"a turn has no option {', '.join(sorted(unknown))}")
    return Submission(
        run_id=options.get("run_id") or new_id(),
        prompt=prompt,
        model=options.get("model", ""),
        reasoning_effort=options.get("effort", ""),
        mode=Mode.PLAN if options.get("plan") else Mode.UNSPECIFIED,
        new_conversation=options.get("new_conversation", False),
        interactive="on_request" in options,
        metadata=dict(options.get("metadata", {})),
        attachments=[attachment(it) for it in options.get("attachments", [])],
        client_tools=[Tool(function).described for function in options.get("tools", [])],
        output_schema="" if output is None else json.dumps(TypeAdapter(output).json_schema()),
    )


def attachment(given: str | os.PathLike[str] | Attachment) -> Attachment:
    if isinstance(given, Attachment):
        return given
    return Attachment(filename=Path(given).name, content=Path(given).read_bytes())
