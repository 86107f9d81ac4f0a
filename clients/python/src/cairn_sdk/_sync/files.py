# Generated from _async/files.py by `make generate`.
"""What can be done with the files of any turn, with no agent."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import BinaryIO

from .. import types
from .._results import Changes, Executed
from ..errors import CairnError, InvalidArgumentError
from .api import Api

PIECE_BYTES = 1 << 20
INPUT_BYTES = 8 << 20
"""All input is sent before any output is read, so more than the buffers between hold could block both sides."""
OUTPUT_BYTES = 16 << 20
"""How much of the end of a command's output is kept."""


class Files:
    def __init__(self, api: Api, reference: str) -> None:
        self._api = api
        self.reference = reference
        """How the API and the `cairn` command name it, such as `app@3`."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.reference}>"

    def files(self, folder: str = "") -> Iterator[types.File]:
        """The entries of one folder, by name."""
        return self._api.pages(
            types.ListFilesRequest(checkpoint=self.reference, path=os.fsencode(folder)), lambda page: page.files
        )

    def read(self, path: str) -> bytes:
        pieces = self._api.stream(types.ReadFileRequest(checkpoint=self.reference, path=os.fsencode(path)))
        return b"".join([piece.data for piece in pieces])

    def read_text(self, path: str) -> str:
        return (self.read(path)).decode()

    def export(self, archive: BinaryIO, path: str = "") -> None:
        """Writes the workspace, or one path of it, as a tar archive."""
        for piece in self._api.stream(
            types.ExportCheckpointRequest(checkpoint=self.reference, path=os.fsencode(path))
        ):
            archive.write(piece.data or b"")

    def changes(self) -> Changes:
        """All that the session has changed since it began, as git sees it."""
        return self._collect(self._api.stream(types.DiffSessionRequest(checkpoint=self.reference)))

    def diff(self, base: "Files | None" = None) -> Changes:
        """What differs from `base`, or from the turn before."""
        request = types.DiffCheckpointsRequest(checkpoint=self.reference, base=base.reference if base else "")
        return self._collect(self._api.stream(request))

    def _collect(
        self, replies: Iterator[types.DiffSessionResponse | types.DiffCheckpointsResponse]
    ) -> Changes:
        every = [reply for reply in replies]
        return Changes([it.change for it in every if it.change], b"".join(it.patch or b"" for it in every))

    def exec(
        self, command: str | Sequence[str], *, stdin: bytes = b"", keep: bool = False, timeout: float | None = None
    ) -> Executed:
        """Runs a bash script, or a program with its arguments, on a throwaway copy of the files.

        With `keep`, what it changes becomes the session's next turn. After `timeout` seconds it is killed.
        """
        if len(stdin) > INPUT_BYTES:
            raise InvalidArgumentError(
                "stdin can have at most 8 MiB; send less, or use `cairn exec`", "invalid_argument"
            )
        words = ["bash", "-c", command] if isinstance(command, str) else list(command)
        words = ["timeout", "--signal=KILL", str(timeout), *words] if timeout else words
        start = types.VisitRequest(start=types.VisitStart(checkpoint=self.reference, command=words, keep=keep))
        pieces = [types.VisitRequest(input=stdin[at : at + PIECE_BYTES]) for at in range(0, len(stdin), PIECE_BYTES)]
        stdout, stderr = bytearray(), bytearray()
        with closing(self._api.stream(start, *pieces, silence=None)) as replies:
            for reply in replies:
                for kept, added in [(stdout, reply.output), (stderr, reply.error_output)]:
                    kept += added or b""
                    del kept[:-OUTPUT_BYTES]
                if end := reply.end:
                    return Executed(
                        end.exit_code, stdout.decode(errors="replace"), stderr.decode(errors="replace"), end.checkpoint
                    )
        raise CairnError("the command ended without an exit code; report this", "internal")

    def publish(
        self, *, branch: str = "", pull_request: bool = False, title: str = "", message: str = ""
    ) -> types.PublishResponse:
        """Pushes these files to a branch of the session's repository."""
        request = types.PublishRequest(
            checkpoint=self.reference, branch=branch, pull_request=pull_request, title=title, message=message
        )
        return self._api.call(request)
