"""All that differs in the synchronous client. `_async_io` has the same names."""

import inspect
from collections.abc import Callable
from time import sleep
from typing import Any

__all__ = ["invoke", "sleep"]


def invoke(function: Callable[[], Any]) -> Any:  # noqa: ANN401
    result = function()
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError("an `async def` function needs AsyncCairn")
    return result
