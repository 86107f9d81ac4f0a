"""What comes back from a turn's files."""

import os
from dataclasses import dataclass

from .types import Checkpoint, FileChange


@dataclass(frozen=True)
class Changes:
    """It prints as its patch, and is false if nothing changed."""

    files: list[FileChange]
    patch: bytes
    """It suits `git apply`."""

    @property
    def paths(self) -> list[str]:
        return [os.fsdecode(file.path) for file in self.files]

    def __str__(self) -> str:
        return self.patch.decode(errors="replace")

    def __bool__(self) -> bool:
        return bool(self.files)


@dataclass(frozen=True)
class Executed:
    exit_code: int
    stdout: str
    stderr: str
    kept: Checkpoint | None
    """With `keep`: the new turn, if a file changed. If the session had moved on, it begins a new session."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0
