# Generated from _async/follower.py by `make generate`.
"""Follows a run to its end, across lost connections, and answers what it asks."""

from collections.abc import Generator
from contextlib import closing
from functools import partial

import httpx

from .. import _sync_io, types
from .._answers import Tool, as_answer, as_result, deny
from .._options import Handlers, new_id
from ..errors import CairnError
from .api import Api, Patience

RECONNECT_SECONDS = 600
SILENCE_SECONDS = 60
"""A connection can die without a sign, so one that has been silent for this long is made again."""


class Follower:
    def __init__(self, api: Api, run: str, handlers: Handlers) -> None:
        self._api, self._run, self._handlers = api, run, handlers
        self._tools = {tool.described.name: tool for tool in map(Tool, handlers.get("tools", []))}
        self._cursor = 0
        self._unanswered: list[types.Request] = []
        self._answers: dict[str, types.AnswerRequestRequest] = {}
        """Each is kept until the server has it, so that an outage does not make a tool run twice."""
        self.messages: dict[str, str] = {}
        self.ended: types.Run | None = None

    def events(self) -> Generator[types.Event, None]:
        """Goes on from the last event that it gave."""
        patience = None
        while not self.ended:
            watch = types.WatchRunRequest(name=self._run, after_sequence=self._cursor)
            try:
                self._answer_all()
                with closing(self._api.stream(watch, silence=SILENCE_SECONDS)) as replies:
                    for reply in replies:
                        if reply.event:
                            patience = None
                            self._note(reply.event)
                            yield reply.event
                            self._answer_all()
            except CairnError as error:
                if isinstance(error.__cause__, httpx.ReadTimeout):
                    patience = None
                patience = patience or Patience(RECONNECT_SECONDS)
                patience.wait(error)

    def _note(self, event: types.Event) -> None:
        self._cursor, self.ended = event.sequence, event.end
        if event.text:
            self.messages[event.text.message_id] = self.messages.get(event.text.message_id, "") + event.text.delta
        if event.discarded:
            self.messages.pop(event.discarded.message_id, None)
        if event.request_opened:
            self._unanswered.append(event.request_opened)

    def _answer_all(self) -> None:
        while self._unanswered:
            request = self._unanswered[0]
            if request.name not in self._answers and (answer := self._decide(request)):
                self._answers[request.name] = types.AnswerRequestRequest(
                    name=request.name, answer=answer, answer_id=new_id()
                )
            if request.name in self._answers:
                self._send(self._answers[request.name])
                del self._answers[request.name]
            del self._unanswered[0]

    def _send(self, answer: types.AnswerRequestRequest) -> None:
        try:
            self._api.call(answer)
        except CairnError as error:
            if error.reason == "prompt_too_large":
                self._send(answer.model_copy(update={"answer": deny("The result is too large to send.")}))
            elif error.reason != "request_resolved":
                raise

    def _decide(self, request: types.Request) -> types.Answer | None:
        call, on_request = request.client_call, self._handlers.get("on_request")
        tool = call and self._tools.get(call.tool)
        if not tool and not on_request:
            return None
        # The events of a run that began earlier have requests that were settled long ago.
        now = (self._api.call(types.GetRequestRequest(name=request.name))).request
        if now and now.resolution:
            return None
        if call and tool:
            try:
                return as_result(_sync_io.invoke(partial(tool.call, call.input)))
            except Exception as error:
                return deny(f"{type(error).__name__}: {error}")
        verdict = on_request and _sync_io.invoke(partial(on_request, request))
        return None if verdict is None else as_answer(verdict)
