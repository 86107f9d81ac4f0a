"""The Connect protocol, as JSON."""

import json
import struct
from collections.abc import Iterator
from typing import Any

from . import errors
from ._messages import Request

PREFIX = struct.Struct(">BI")
END_OF_STREAM = 2
ERRORS = {
    "invalid_argument": errors.InvalidArgumentError,
    "out_of_range": errors.InvalidArgumentError,
    "unauthenticated": errors.UnauthenticatedError,
    "permission_denied": errors.PermissionDeniedError,
    "not_found": errors.NotFoundError,
    "already_exists": errors.ConflictError,
    "failed_precondition": errors.ConflictError,
    "aborted": errors.ConflictError,
    "resource_exhausted": errors.LimitError,
    "unavailable": errors.UnavailableError,
}


def encode(request: Request) -> bytes:
    return request.model_dump_json(by_alias=True, exclude_defaults=True).encode()


def envelope(request: Request) -> bytes:
    message = encode(request)
    return PREFIX.pack(0, len(message)) + message


class Envelopes:
    """Finds the messages in a stream's bytes."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self.has_ended = False

    def read(self, data: bytes) -> Iterator[bytes]:
        self._unread += data
        while len(self._unread) >= PREFIX.size:
            flags, length = PREFIX.unpack_from(self._unread)
            if len(self._unread) < PREFIX.size + length:
                return
            message = bytes(self._unread[PREFIX.size : PREFIX.size + length])
            del self._unread[: PREFIX.size + length]
            self.has_ended = bool(flags & END_OF_STREAM)
            if not self.has_ended:
                yield message
            elif error := json.loads(message).get("error"):
                raise failure(error)


def failure(error: dict[str, Any]) -> errors.CairnError:
    reasons = [detail["debug"]["reason"] for detail in error.get("details", []) if "debug" in detail]
    return ERRORS.get(error["code"], errors.CairnError)(error.get("message", ""), next(iter(reasons), error["code"]))


def refusal(status: int, body: bytes) -> errors.CairnError:
    """An error that is not in Connect's form is a proxy's, or another server's."""
    try:
        return failure(json.loads(body))
    except (ValueError, KeyError, AttributeError):
        kind = errors.UnavailableError if status in (429, 502, 503, 504) else errors.CairnError
        return kind(f"the server answered {status}, and not as Cairn does; check CAIRN_SERVER", "server_unreachable")
