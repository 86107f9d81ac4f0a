# Generated from _async/session.py by `make generate`.
"""Sessions, their runs, and the turns that those leave."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Generic, Unpack, cast

from pydantic import TypeAdapter
from typing_extensions import TypeVar

from .. import _options, types
from .._options import Handlers, Options, new_id
from ..errors import RunCancelledError, RunFailedError
from .api import Api
from .files import Files
from .follower import Follower

Output = TypeVar("Output", default=None)


class Forkable(Files):
    def fork(self, name: str = "", *, agent: str = "", files_only: bool = False) -> "Session":
        """A new session with these files and this conversation. Another harness needs `files_only`."""
        name = name or new_id()
        request = types.ForkSessionRequest(checkpoint=self.reference, session=name, agent=agent, files_only=files_only)
        # The fork of a shared session belongs to the owner who shared it.
        fork = (self._api.call(request)).session or types.Session()
        return Session(self._api.naming(fork.owner), name)


class Turn(Forkable, Generic[Output]):
    """A session's files and conversation at one point. It never changes."""

    def __init__(
        self, api: Api, checkpoint: types.Checkpoint, run: types.Run | None = None, output: Output | None = None
    ) -> None:
        _, session, _, last = checkpoint.name.split("/")
        super().__init__(api, f"salvage:{last}" if checkpoint.turn < 0 else f"{session}@{last}")
        self.session = Session(api, session)
        self.checkpoint = checkpoint
        self.number = checkpoint.turn
        self.run = run
        """The run that made it, with its usage and why it stopped."""
        self.answer = run.answer if run else ""
        self._output = output

    @property
    def output(self) -> Output:
        """The answer, as the type that the turn was asked for."""
        if not (self.run and self.run.structured_output):
            raise ValueError("this turn has no structured answer: it was given no `output`, or was stopped early")
        return cast(Output, self._output)


class Run(Generic[Output]):
    """A turn in progress. It goes on whether or not this process does."""

    def __init__(self, api: Api, name: str, output: type[Output] | None, handlers: Handlers) -> None:
        self.id = name.rpartition("/")[2]
        self._api, self._output, self._given = api, output, 0
        self._follower = Follower(api, self.id, handlers)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @property
    def text(self) -> str:
        """What the agent has said in the events so far, without what it has withdrawn."""
        return "\n\n".join(self._follower.messages.values())

    def events(self) -> Generator[types.Event, None]:
        """Each event once, in order, up to `end`. If you stop early, the next call goes on from there."""
        with closing(self._follower.events(self._given)) as events:
            for event in events:
                self._given = event.sequence
                yield event

    def wait(self) -> Turn[Output]:
        """Raises `RunFailedError` or `RunCancelledError` if the run left no turn."""
        for _ in self._follower.events(self._follower.cursor):
            pass
        run = self._follower.ended or self.info()
        if not run.checkpoint:
            raise RunFailedError(run) if run.error else RunCancelledError(run)
        kind, answer = self._output, run.structured_output
        output = TypeAdapter(kind).validate_json(answer) if kind is not None and answer else None
        return Turn(self._api, run.checkpoint, run, output)

    def info(self) -> types.Run:
        return (self._api.call(types.GetRunRequest(name=self.id))).run or types.Run()

    def steer(self, text: str) -> None:
        """Tells the working agent something. Raises `ConflictError` if it has finished."""
        self._api.call(types.SteerRunRequest(name=self.id, text=text, steer_id=new_id()))

    def interrupt(self) -> Turn[Output]:
        """Ends the turn now, and keeps its work."""
        self._api.call(types.InterruptRunRequest(name=self.id))
        return self.wait()

    def cancel(self) -> None:
        """Ends the run, and discards its work."""
        self._api.call(types.CancelRunRequest(name=self.id))


class Session(Forkable):
    """One conversation with one workspace. Its methods for files work on its head."""

    def __init__(self, api: Api, name: str, agent: str = "", repository: types.Repository | None = None) -> None:
        self.name = name.removeprefix("sessions/")
        super().__init__(api, self.name)
        self._agent, self._repository = agent, repository

    def run(
        self, prompt: str, *, output: type[Output] | None = None, **options: Unpack[Options]
    ) -> Turn[Output]:
        """Takes a turn. With `output`, such as a Pydantic model, the agent must answer with one."""
        return (self.start(prompt, output=output, **options)).wait()

    def start(
        self, prompt: str, *, output: type[Output] | None = None, **options: Unpack[Options]
    ) -> Run[Output]:
        """Like `run`, but returns as soon as the turn is queued."""
        submission = _options.submission(prompt, output, options)
        submission.session, submission.agent, submission.repository = self.name, self._agent, self._repository
        self._api.call(types.CreateRunRequest(submission=submission))
        return Run(self._api, submission.run_id, output, options)

    def info(self) -> types.Session:
        return (self._api.call(types.GetSessionRequest(name=self.name))).session or types.Session()

    def turn(self, number: int | None = None) -> Turn[None]:
        """That turn, or the head."""
        name = self.name if number is None else f"{self.name}@{number}"
        checkpoint = (self._api.call(types.GetCheckpointRequest(name=name))).checkpoint or types.Checkpoint()
        run = Run(self._api, checkpoint.run, None, {}).info() if checkpoint.run else None
        return Turn(self._api, checkpoint, run)

    def checkpoints(self) -> Iterator[types.Checkpoint]:
        """Newest first."""
        return self._api.pages(types.ListCheckpointsRequest(parent=self.name), lambda page: page.checkpoints)

    def runs(self) -> Iterator[types.Run]:
        """Newest first."""
        return self._api.pages(types.ListRunsRequest(parent=self.name), lambda page: page.runs)

    def rewind(self, number: int) -> None:
        """Goes back to that turn's files and conversation. Later turns stay, so rewinding to one undoes this."""
        self._api.call(types.RewindSessionRequest(checkpoint=f"{self.name}@{number}"))

    def recover(self, failed: types.Run) -> Turn[None]:
        """Makes what was saved of a failed run the next turn."""
        recovered = self._api.call(types.RecoverRunRequest(name=failed.name))
        return Turn(self._api, recovered.checkpoint or types.Checkpoint())

    def delete(self) -> None:
        self._api.call(types.DeleteSessionRequest(name=self.name))
