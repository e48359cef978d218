"""Continuous queries: the matching entries that exist and all that arrive, through a chain of processors."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from tuplegrid_space.durations import Duration
from tuplegrid_space.errors import Invalid
from tuplegrid_space.listener import AsyncListener
from tuplegrid_space.processors import Processor, Takes, pipe, pipe_async, processor

if TYPE_CHECKING:
    from tuplegrid_space.sync import Listener


def chain_of(
    functions: Sequence[Callable[..., Any]], timeout: Duration | None, *, sync: bool
) -> list[Processor]:
    chain = [processor(each, getattr(each, "__name__", repr(each)), default=object) for each in functions]
    for link in chain:
        if sync and link.is_async:
            raise Invalid("an async processor needs the query of an AsyncSpace")
        streams = link.takes in (Takes.ONE, Takes.STREAM if sync else Takes.ASYNC_STREAM)
        if not streams and timeout is None:
            wanted = "an Iterator" if sync else "an AsyncIterator"
            raise Invalid(f"a processor would wait for the end of an endless query; have it take {wanted}")
    return chain


class AsyncQuery:
    def __init__(
        self, listener: AsyncListener[Any], chain: list[Processor], timeout: Duration | None
    ) -> None:
        async def matches() -> AsyncIterator[Any]:
            while (entry := await listener.get(timeout)) is not None:
                yield entry
            await listener.close()

        self.close = listener.close
        self._outputs = pipe_async(chain, matches())
        self._cancelled = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._cancelled:  # or else it would seem to have run out
            raise Invalid(
                "a wait for this query was cancelled, which ends it; cancel waits on `notify` instead"
            )
        try:
            return await anext(self._outputs)
        except asyncio.CancelledError:
            self._cancelled = True
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Query:
    """Its processors run in the thread that iterates it."""

    def __init__(self, listener: Listener[Any], chain: list[Processor], timeout: Duration | None) -> None:
        def matches() -> Iterator[Any]:
            while entries := listener.run_async(lambda inner: inner.get_many(timeout)):
                yield from entries
            listener.close()

        self.close = listener.close
        self._outputs = pipe(chain, matches())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._outputs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
