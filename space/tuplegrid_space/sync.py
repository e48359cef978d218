"""The space for code without asyncio: each call runs the async one on a background event loop."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload
from weakref import WeakValueDictionary

from tuplegrid_space import filing
from tuplegrid_space.dead import DeadLetter, DeadLetters
from tuplegrid_space.durations import Duration
from tuplegrid_space.entry import AnyEntry, Entry
from tuplegrid_space.job import AsyncJob
from tuplegrid_space.lease import AsyncLease
from tuplegrid_space.listener import AsyncListener
from tuplegrid_space.operations import Operations
from tuplegrid_space.query import Query, chain_of
from tuplegrid_space.shell import Shell, blocking
from tuplegrid_space.space import AsyncSpace, submitting
from tuplegrid_space.store import Store
from tuplegrid_space.structures.stream import DataStream
from tuplegrid_space.structures.sync import Barrier, Dictionary
from tuplegrid_space.template import Like
from tuplegrid_space.transaction import AsyncTransaction

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from tuplegrid_space.compute.dataset import Dataset, Files
    from tuplegrid_space.structures.array import Array, Matrix

Ops = TypeVar("Ops", bound=Operations)
T = TypeVar("T")


class Lease(Shell[AsyncLease]):
    renew = blocking(AsyncLease.renew)
    cancel = blocking(AsyncLease.cancel)
    wait_taken = blocking(AsyncLease.wait_taken)


class Job(Shell[AsyncJob]):
    done = blocking(AsyncJob.done)
    wait = blocking(AsyncJob.wait)
    peek = blocking(AsyncJob.peek)
    seal = blocking(AsyncJob.seal)
    cancel = blocking(AsyncJob.cancel)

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
        return self.iterate_async(AsyncJob.dead_letters)


class Dead(Shell[DeadLetters]):
    count = blocking(DeadLetters.count)
    retry = blocking(DeadLetters.retry)
    drop = blocking(DeadLetters.drop)

    def list(
        self, *, stage: str | None = None, job: str | None = None, ids: Collection[str] | None = None
    ) -> Iterator[DeadLetter]:
        return self.iterate_async(lambda dead: dead.list(stage=stage, job=job, ids=ids))


class Listener(Shell[AsyncListener[T]]):
    """An iterator of entries. Where it may have missed some it raises Missed, and can then be read on."""

    def get(self, timeout: Duration | None = None) -> T | None:
        return self._run(self._inner.get(timeout))

    def close(self) -> None:
        self._run(self._inner.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (entry := self.get()) is None:
            raise StopIteration
        return entry

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Operations(Shell[Ops]):
    read = blocking(Operations.read)
    take = blocking(Operations.take)
    read_if_exists = blocking(Operations.read_if_exists)
    take_if_exists = blocking(Operations.take_if_exists)
    take_many = blocking(Operations.take_many)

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

    write = blocking(AsyncTransaction.write)
    count = blocking(AsyncTransaction.count)
    prepare = blocking(AsyncTransaction.prepare)
    commit = blocking(AsyncTransaction.commit)
    abort = blocking(AsyncTransaction.abort)

    def submit(self, pipeline: str, entries: AnyEntry | Iterable[AnyEntry]) -> Job:
        """Feed a pipeline one job, whole, when the transaction commits. It does not wait at the watermark."""
        in_hand = entries if isinstance(entries, dict | Entry) else list(entries)
        return Job(self._run(self._inner.submit(pipeline, in_hand)), self._loop)

    def _end(self) -> None:
        self._inner._end()

    @property
    def space(self) -> Space:
        """The space itself, for whatever should not be part of the transaction."""
        return Space(self._inner.space, self._loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._run(self._inner.__aexit__(error_type))


class Space(_Operations[AsyncSpace]):
    """A connection to one space. It is safe to share between threads."""

    count = blocking(AsyncSpace.count)
    clear = blocking(AsyncSpace.clear)
    change = blocking(AsyncSpace.change)
    status = blocking(AsyncSpace.status)
    close = blocking(AsyncSpace.close)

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

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as its name. A worker connects with its own credentials, and one that comes back is itself."""
        _sent[self.name, os.getpid()] = self
        return _shared, (self.name,)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def dead(self) -> Dead:
        return Dead(self._inner.dead, self._loop)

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
        return Lease(
            self._run(self._inner.write(entry, kind=kind, lease=lease, delay=delay, id=id)), self._loop
        )

    def contents(self, template: Like[T]) -> Iterator[T]:
        """Every match that stays readable for the whole iteration, once. It is no snapshot."""
        for entries in self.iterate_async(lambda space: space.pages(template)):
            yield from entries

    def notify(self, template: Like[T]) -> Listener[T]:
        """Listen for the matching entries that are written from now on."""
        return Listener(self._run(self._inner.notify(template)), self._loop)

    def query(
        self, template: Like[Any], *processors: Callable[..., Any], timeout: Duration | None = None
    ) -> Query:
        """The matches that exist and all that arrive, passed through the processors, and left in the space.

        It ends when none has come for `timeout`.
        """
        chain = chain_of(processors, timeout, sync=True)
        return Query(Listener(self._run(self._inner.follow(template)), self._loop), chain, timeout)

    @overload
    def dataset(self, source: Like[T] | Iterable[T], **options: Any) -> Dataset[T]: ...
    @overload
    def dataset(self, *, files: Files, **options: Any) -> Dataset[str]: ...
    def dataset(self, source: Any = None, **options: Any) -> Dataset[Any]:
        """The items of an iterable, the entries that match a template, or the lines of `files`.

        The options are `encoding`, `partition_size`, `progress`, and a GridExecutor's `attributes`, as a dict.
        """
        from tuplegrid_space.compute.dataset import dataset_of

        return dataset_of(self, source, **options)

    def dictionary(self, name: str) -> Dictionary:
        return Dictionary(self, name)

    def barrier(self, name: str, parties: int) -> Barrier:
        return Barrier(self, name, parties)

    def stream(self, name: str) -> DataStream:
        return DataStream(self, name)

    def array(
        self,
        name: str,
        values: ArrayLike | None = None,
        *,
        shape: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """The one of that name. With `values`, or a `shape` of zeros, a new one takes its place."""
        from tuplegrid_space.structures.array import Array

        return Array.named(self, name, values, shape, dtype)

    def matrix(
        self,
        name: str,
        values: ArrayLike | None = None,
        *,
        shape: tuple[int, int] | None = None,
        dtype: DTypeLike | None = None,
    ) -> Matrix:
        """The one of that name. With `values`, or a `shape` of zeros, a new one takes its place."""
        from tuplegrid_space.structures.array import Matrix

        return Matrix.named(self, name, values, shape, dtype)

    def transaction(self) -> Transaction:
        return Transaction(self._inner.transaction(), self._loop)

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
            self._run(feeder.seal())
        return job

    def job(self, id: str) -> Job:
        """A job by its id, from any client."""
        return Job(self._inner.job(id), self._loop)


_sent: WeakValueDictionary[tuple[str, int], Space] = WeakValueDictionary()


def _shared(name: str) -> Space:
    return _sent.get((name, os.getpid())) or _connected(name, os.getpid())


@functools.cache
def _connected(name: str, process: int) -> Space:
    return Space(AsyncSpace(Store(name, None, patience=math.inf)))
