"""A client of Cairn, which runs Claude Code and Codex in durable sandboxes.

session = Cairn().session("app", agent="claude", repository=URL)
turn = session.run("Mend the flaky test")
print(turn.answer, turn.changes())
turn.publish(pull_request=True)

`AsyncCairn` is the same with `await`. `types` has the API's messages, and `errors` what can be raised.
"""

from . import errors, types
from ._answers import allow, deny
from ._async.client import AsyncCairn
from ._async.session import AsyncRun, AsyncSession, AsyncTurn
from ._results import Changes, Executed
from ._sync.client import Cairn
from ._sync.session import Run, Session, Turn
from .errors import CairnError

__all__ = [
    "AsyncCairn",
    "AsyncRun",
    "AsyncSession",
    "AsyncTurn",
    "Cairn",
    "CairnError",
    "Changes",
    "Executed",
    "Run",
    "Session",
    "Turn",
    "allow",
    "deny",
    "errors",
    "types",
]
