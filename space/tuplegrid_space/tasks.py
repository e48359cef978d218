"""Ways of waiting that asyncio lacks."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from tuplegrid_space.errors import Full

T = TypeVar("T")
log = logging.getLogger("tuplegrid")


async def wait_for(event: asyncio.Event, timeout: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(None if timeout == math.inf else timeout):
            await event.wait()
    return event.is_set()


async def first_of(*runners: Coroutine[Any, Any, object]) -> None:
    """Run until one ends, and stop the others."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def when_there_is_room(commit: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await commit()
        except Full as error:
            log.warning("%s; trying again", error)
            await asyncio.sleep(2)
