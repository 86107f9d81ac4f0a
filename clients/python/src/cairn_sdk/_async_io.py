"""All that differs in the asynchronous client. `_sync_io` has the same names."""

import asyncio
import inspect
from asyncio import sleep
from collections.abc import Callable
from typing import Any

__all__ = ["invoke", "sleep"]


async def invoke(function: Callable[[], Any]) -> Any:  # noqa: ANN401
    """Calls a user's function. A plain one gets a thread, since it may block."""
    result = await asyncio.to_thread(function)
    return await result if inspect.isawaitable(result) else result
