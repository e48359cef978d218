"""The space for code without asyncio: each call runs the async one on a background event loop."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import uvloop

from tuplegrid_space import filing
from tuplegrid_space.dead import DeadLetter, DeadLetters
from tuplegrid_space.durations import Duration
from tuplegrid_space.entry import AnyEntry, Entry
from tuplegrid_space.errors import Invalid
from tuplegrid_space.job import AsyncJob
from tuplegrid_space.lease import AsyncLease
from tuplegrid_space.listener import AsyncListener
from tuplegrid_space.operations import Operations
from tuplegrid_space.space import AsyncSpace, submitting
from tuplegrid_space.template import Like
from tuplegrid_space.transaction import AsyncTransaction

A = TypeVar("A")
Ops = TypeVar("Ops", bound=Operations)
T = TypeVar("T")
P = ParamSpec("P")

_starting = threading.Lock()


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tuplegrid", daemon=True).start()
    return loop


class _Shell(Generic[A]):
    def __init__(self, inner: A) -> None:
        self._inner = inner
        self._process = os.getpid()
        with _starting:
            self._loop = _loop_of(self._process)

    def _run(self, call: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._process:
            call.close()
            raise Invalid("a connection to the space does not survive a fork: connect in the child process")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def _iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def step() -> T | None:
            return await anext(items, None)

        while (item := self._run(step())) is not None:
            yield item


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: _Shell[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method(self._inner, *args, **kwargs))

    return call


class Lease(_Shell[AsyncLease]):
    renew = _blocking(AsyncLease.renew)
    cancel = _blocking(AsyncLease.cancel)


class Job(_Shell[AsyncJob]):
    done = _blocking(AsyncJob.done)
    wait = _blocking(AsyncJob.wait)
    cancel = _blocking(AsyncJob.cancel)

    @property
    def id(self) -> str:
        return self._inner.id

    def __repr__(self) -> str:
        return repr(self._inner)

    def results(self, cls: type[Any] = object, *, timeout: Duration | None = None) -> Iterator[Any]:
        """Each result as it comes, in no set order. A result leaves the space after it has been yielded.

        Ends with JobFailed if the job left dead letters. `timeout` bounds each wait for the next result.
        """
        job = self._inner
        while self._run(job.fetch(timeout)):
            try:
                while (result := job.read_on(cls)) is not None:
                    yield result
            except GeneratorExit:
                # The garbage collector may call this from any thread, even the loop's, so it cannot wait.
                self._loop.call_soon_threadsafe(job.settle_soon)
                raise

    def dead_letters(self) -> Iterator[DeadLetter]:
        return self._iterate(self._inner.dead_letters())


class Dead(_Shell[DeadLetters]):
    count = _blocking(DeadLetters.count)
    retry = _blocking(DeadLetters.retry)
    drop = _blocking(DeadLetters.drop)

    def list(self, *, stage: str | None = None, job: str | None = None) -> Iterator[DeadLetter]:
        return self._iterate(self._inner.list(stage=stage, job=job))


class Listener(_Shell[AsyncListener[T]]):
    """An iterator of entries. Where it may have missed some it raises Missed, and can then be read on."""

    def get(self, timeout: Duration | None = None) -> T | None:
        return self._run(self._inner.get(timeout))

    def close(self) -> None:
        self._run(self._inner.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return self._run(self._inner.__anext__())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Operations(_Shell[Ops]):
    read = _blocking(Operations.read)
    take = _blocking(Operations.take)
    read_if_exists = _blocking(Operations.read_if_exists)
    take_if_exists = _blocking(Operations.take_if_exists)
    take_many = _blocking(Operations.take_many)

    def write_many(
        self,
        entries: Iterable[AnyEntry],
        *,
        kind: str | None = None,
        lease: Duration | None = None,
        delay: Duration = 0,
    ) -> None:
        """Write all of the entries, or none."""
        # The caller's iterable is run here, in the caller's thread.
        self._run(self._inner.write_drafts(filing.draft(entries, kind, lease, delay)))


class Transaction(_Operations[AsyncTransaction]):
    """All of it happens, or none. As a context manager it commits on exit, and aborts on an exception."""

    write = _blocking(AsyncTransaction.write)
    count = _blocking(AsyncTransaction.count)
    prepare = _blocking(AsyncTransaction.prepare)
    commit = _blocking(AsyncTransaction.commit)
    abort = _blocking(AsyncTransaction.abort)

    def submit(self, pipeline: str, entries: AnyEntry | Iterable[AnyEntry]) -> Job:
        """Feed a pipeline one job, whole, when the transaction commits. It does not wait at the watermark."""
        in_hand = entries if isinstance(entries, dict | Entry) else list(entries)
        return Job(self._run(self._inner.submit(pipeline, in_hand)))

    @property
    def space(self) -> Space:
        """The space itself, for whatever should not be part of the transaction."""
        return Space(self._inner.space)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._run(self._inner.__aexit__(error_type))


class Space(_Operations[AsyncSpace]):
    """A connection to one space. It is safe to share between threads."""

    count = _blocking(AsyncSpace.count)
    clear = _blocking(AsyncSpace.clear)
    change = _blocking(AsyncSpace.change)
    status = _blocking(AsyncSpace.status)
    close = _blocking(AsyncSpace.close)

    @classmethod
    def connect(cls, name: str, url: str | None = None, *, transient: bool = False) -> Self:
        """The space is created if need be; if `transient`, in the server's memory only."""
        space = cls(AsyncSpace.connect(name, url, transient=transient))
        space._run(space._inner.__aenter__())
        return space

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def dead(self) -> Dead:
        return Dead(self._inner.dead)

    def write(
        self,
        entry: AnyEntry,
        *,
        kind: str | None = None,
        lease: Duration | None = None,
        delay: Duration = 0,
        id: str | None = None,
    ) -> Lease:
        """Add a copy of the entry. It appears after `delay`, and goes when `lease` has passed after that.

        A dict needs a `kind`. A write whose `id` was used in the last 24 hours adds nothing.
        """
        return Lease(self._run(self._inner.write(entry, kind=kind, lease=lease, delay=delay, id=id)))

    def contents(self, template: Like[T]) -> Iterator[T]:
        """Every match that stays readable for the whole iteration, once. It is no snapshot."""
        for entries in self._iterate(self._inner.pages(template)):
            yield from entries

    def notify(self, template: Like[T]) -> Listener[T]:
        """Listen for the matching entries that are written from now on."""
        return Listener(self._run(self._inner.notify(template)))

    def run_async(self, use: Callable[[AsyncSpace], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine on the async space behind this one, and wait for it."""
        return self._run(use(self._inner))

    def transaction(self) -> Transaction:
        return Transaction(self._inner.transaction())

    def submit(
        self, pipeline: str, entries: AnyEntry | Iterable[AnyEntry], *, timeout: Duration | None = None
    ) -> Job:
        """Feed entries to a pipeline as one job, and return once they are all stored.

        Waits while the first queue is at its high watermark, and past `timeout` raises Full.
        """
        feeder = self._run(self._inner.feeder(pipeline))
        with submitting(feeder, job := self.job(feeder.job)):
            for chunk in feeder.inlet.chunks(entries):
                self._run(feeder.feed(chunk, timeout))
        return job

    def job(self, id: str) -> Job:
        """A job by its id, from any client."""
        return Job(self._inner.job(id))
