"""What every sync class is built on: it runs the methods of an async one on that one's event loop."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import uvloop

from tuplegrid_space.errors import Invalid

A = TypeVar("A")
T = TypeVar("T")
P = ParamSpec("P")

_starting = threading.Lock()


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tuplegrid", daemon=True).start()
    return loop


class Shell(Generic[A]):
    def __init__(self, inner: A, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """By default the loop is one in a background thread, which the whole process shares."""
        self._inner = inner
        self._process = os.getpid()
        with _starting:
            self._loop = loop or _loop_of(self._process)

    def _run(self, call: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._process:
            call.close()
            raise Invalid("a connection to the space does not survive a fork: connect in the child process")
        if asyncio._get_running_loop() is self._loop:
            call.close()
            raise Invalid("the space cannot be used inside an `update` function; read what it needs before")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def run_async(self, use: Callable[[A], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine on the async object behind this one, and wait for it."""
        return self._run(use(self._inner))

    def _clean_up(self, call: Coroutine[Any, Any, object]) -> None:
        """The garbage collector may start this in the loop's own thread or after its end, and cannot wait."""
        if not self._loop.is_running():
            call.close()
        elif asyncio._get_running_loop() is self._loop or sys.is_finalizing():
            self._loop.call_soon_threadsafe(self._loop.create_task, call)
        else:
            self._run(call)

    def iterate_async(self, use: Callable[[A], AsyncIterator[T]]) -> Iterator[T]:
        items = use(self._inner)

        async def step() -> T | None:
            return await anext(items, None)

        while (item := self._run(step())) is not None:
            yield item


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Shell[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method(self._inner, *args, **kwargs))

    return call
