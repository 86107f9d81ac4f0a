"""Makes the API's calls, and makes them again where that is safe."""

import copy
import random
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Self, TypeVar, cast

import httpx

from .. import _async_io, _wire
from .._messages import Call, Request, Response, Stream
from .._settings import KEEP_ALIVE, Settings, proxy_for
from ..errors import CairnError, UnavailableError

Item = TypeVar("Item")

CONNECT_SECONDS = 10
RETRY_SECONDS = 10
READS = ("Get", "List", "Search")
# How long the server may be silent. A download can wait 5 minutes for its slot, and a publish can take 30.
READ_SECONDS, DOWNLOAD_SECONDS, CHANGE_SECONDS = 30, 6 * 60, 35 * 60
REPEATABLE = (*READS, "CancelRunRequest", "Interrupt", "Recover", "Rewind", "Publish")
"""The beginnings of the names of requests that do no harm if they arrive twice. So do those with one of `IDS`."""
IDS = ("steer_id", "answer_id", "run_id")


class Patience:
    """Waits longer after each failure, until its time is up."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._delay = 0.1

    async def wait(self, error: CairnError) -> None:
        if not is_transient(error) or time.monotonic() > self._deadline:
            raise error
        await _async_io.sleep(self._delay * random.uniform(1, 1.5))
        self._delay = min(self._delay * 2, 3)


class AsyncApi:
    """Every RPC, by its request from `cairn_sdk.types`."""

    def __init__(self, settings: Settings) -> None:
        # Each run that is followed has a connection of its own.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        transport = httpx.AsyncHTTPTransport(
            verify=settings.tls, limits=limits, socket_options=KEEP_ALIVE, proxy=proxy_for(settings.url)
        )
        self._http = httpx.AsyncClient(base_url=settings.url, headers=settings.headers, transport=transport)
        self._owner: dict[str, str] = {}

    def naming(self, owner: str) -> Self:
        """The same connection, for calls about this owner's sessions."""
        other = copy.copy(self)
        other._owner = {"cairn-owner": owner} if owner else self._owner
        return other

    async def aclose(self) -> None:
        await self._http.aclose()

    async def call(self, request: Call[Response]) -> Response:
        patience = Patience(RETRY_SECONDS)
        while True:
            try:
                return await self._call_once(request)
            except CairnError as error:
                if not is_repeatable(request) and not isinstance(error.__cause__, httpx.ConnectError):
                    raise
                await patience.wait(error)

    async def _call_once(self, request: Call[Response]) -> Response:
        (path, kind), headers = request.rpc, {"content-type": "application/json", **self._owner}
        timeout = timeouts(READ_SECONDS if type(request).__name__.startswith(READS) else CHANGE_SECONDS)
        try:
            response = await self._http.post(
                f"/cairn.v1.{path}", content=_wire.encode(request), headers=headers, timeout=timeout
            )
        except httpx.TransportError as error:
            raise self._unreachable(error) from error
        if response.status_code != httpx.codes.OK:
            raise _wire.refusal(response.status_code, response.content)
        return cast(Response, kind.model_validate_json(response.content))

    async def stream(
        self, *requests: Stream[Response], silence: float | None = DOWNLOAD_SECONDS
    ) -> AsyncGenerator[Response, None]:
        """Sends all of the requests, and then yields the replies. It fails after `silence` seconds without one."""
        (path, kind), envelopes = requests[0].rpc, _wire.Envelopes()
        try:
            async with self._http.stream(
                "POST",
                f"/cairn.v1.{path}",
                content=b"".join(map(_wire.envelope, requests)),
                headers={"content-type": "application/connect+json", **self._owner},
                timeout=timeouts(silence),
            ) as response:
                if response.status_code != httpx.codes.OK:
                    raise _wire.refusal(response.status_code, await response.aread())
                async for data in response.aiter_bytes():
                    for message in envelopes.read(data):
                        yield kind.model_validate_json(message)
        except httpx.TransportError as error:
            raise self._unreachable(error) from error
        if not envelopes.has_ended:
            raise self._unreachable("the reply broke off")

    async def pages(
        self, request: Call[Response], items: Callable[[Response], Iterable[Item]]
    ) -> AsyncGenerator[Item, None]:
        """The `items` of each page of a listing. A page is fetched only when it is needed."""
        while True:
            page = await self.call(request)
            for item in items(page):
                yield item
            if not (token := getattr(page, "next_page_token", "")):
                return
            request = request.model_copy(update={"page_token": token})

    def _unreachable(self, cause: object) -> UnavailableError:
        message = f"cannot reach {self._http.base_url}: {str(cause) or type(cause).__name__}"
        return UnavailableError(f"{message}; check CAIRN_SERVER, and that it is running", "server_unreachable")


def timeouts(silence: float | None) -> httpx.Timeout:
    return httpx.Timeout(DOWNLOAD_SECONDS, connect=CONNECT_SECONDS, read=silence)


def is_transient(error: Exception) -> bool:
    return isinstance(error, UnavailableError) or (isinstance(error, CairnError) and error.reason == "server_busy")


def is_repeatable(request: Request) -> bool:
    carrier = getattr(request, "submission", request)
    return type(request).__name__.startswith(REPEATABLE) or any(getattr(carrier, name, "") for name in IDS)
