"""The space as async code uses it. The sync API is a shell over this one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tuplegrid_space import filing
from tuplegrid_space.change import Change
from tuplegrid_space.dead import DeadLetters
from tuplegrid_space.durations import Duration, deadline_of
from tuplegrid_space.entry import AnyEntry, encode_update
from tuplegrid_space.errors import Conflict, Full, Invalid
from tuplegrid_space.feeder import Feeder, Inlet
from tuplegrid_space.finder import Finder
from tuplegrid_space.gate import Gate
from tuplegrid_space.job import AsyncJob
from tuplegrid_space.keys import NONE, Key, State, digest, new_id, token_name
from tuplegrid_space.lease import AsyncLease
from tuplegrid_space.listener import AsyncListener
from tuplegrid_space.messages import Write
from tuplegrid_space.operations import Operations
from tuplegrid_space.pack import Stored
from tuplegrid_space.query import AsyncQuery, chain_of
from tuplegrid_space.search import READABLE, TAKEABLE, Match, Search
from tuplegrid_space.status import SpaceStatus, observe
from tuplegrid_space.store import Store
from tuplegrid_space.structures.barrier import AsyncBarrier
from tuplegrid_space.structures.dictionary import AsyncDictionary
from tuplegrid_space.template import Like, Template, as_template
from tuplegrid_space.transaction import AsyncTransaction

if TYPE_CHECKING:
    from tuplegrid_space.compute.async_dataset import AsyncDataset
    from tuplegrid_space.sync import Space

T = TypeVar("T")


class AsyncSpace(Operations):
    """Use it as `async with AsyncSpace.connect(...) as space`, or await it and later `close` it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.finder = Finder(store)
        self.dead = DeadLetters(store)
        self._gate = Gate(store)

    @classmethod
    def connect(cls, name: str, url: str | None = None, *, transient: bool = False) -> Self:
        """The space is created if need be; if `transient`, in the server's memory only."""
        return cls(Store(name, url, transient=transient))

    @property
    def name(self) -> str:
        return self.store.bucket.space

    async def open(self) -> Self:
        """Awaiting the space does this, and so does its first use."""
        await self.store.open()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.store.close()

    async def write(
        self,
        entry: AnyEntry,
        *,
        kind: str | None = None,
        lease: Duration | None = None,
        delay: Duration = 0,
        id: str | None = None,
    ) -> AsyncLease:
        """Add a copy of the entry. It appears after `delay`, and goes when `lease` has passed after that.

        A dict needs a `kind`. A write whose `id` was used in the last 24 hours adds nothing.
        """
        if id is not None and not (isinstance(id, str) and id):
            raise Invalid(f"a write's id is text that no other write has, not {id!r}")
        await self
        change = Change(puts=await self.store.file(filing.draft([entry], kind, lease, delay)))
        key, pack, _ = change.puts[0]
        if id is not None:
            change.notes.append(Write(f"i.{digest(id)}", str(key).encode(), expect=0))
        try:
            await self.store.commit(change)
        except Conflict:
            if id is None or not (first := await self.store.bucket.last(change.notes[0].key)).data:
                raise
            key = Key.parse(first.data.decode())
        return AsyncLease(self.store, key, pack.expires)

    async def write_drafts(self, drafts: list[filing.Drafts]) -> None:
        await self
        if drafts:
            await self.store.commit(Change(drafts=drafts))

    async def _get(
        self, templates: list[Template[Any]], limit: int, deadline: float, *, take: bool, if_exists: bool
    ) -> list[Any]:
        await self
        search = self.finder.search(templates, TAKEABLE if take else READABLE)
        claim = self._remove if take else _leave
        if if_exists:
            held = Search(self.store, templates, lambda s: s.key.state in (State.HELD, State.SHARED))
            return await self.finder.get_if_exists(search, held, claim, deadline)
        return await self.finder.get(search, limit, claim, deadline)

    async def _remove(self, matches: list[Match]) -> list[Stored]:
        def put_back() -> None:
            parts = [
                filing.part_of(m.stored, m.positions, entries=m.raw, blob=None, turn="") for m in matches
            ]
            puts = [
                filing.freed(p._replace(key=p.key._replace(id=new_id())), self.store.now()) for p in parts
            ]
            self.store.in_background(self.store.commit(Change(puts=puts)))

        rest = [put for match in matches for put in filing.without(match.stored, match.positions)]
        return await self.store.commit(
            Change([match.stored for match in matches], rest), if_abandoned=put_back
        )

    async def change(
        self, template: Like[T], update: Callable[[T], T], timeout: Duration | None = 0
    ) -> T | None:
        """Atomically replace one matching entry by `update(entry)`, and return that. It keeps its lease.

        `update` is called again if another client changes the entry first.
        """

        async def replace(matches: list[Match]) -> list[Stored]:
            ((stored, positions, (old,), entries),) = matches
            before, entries[0] = type(entries[0]), update(entries[0])
            if type(entries[0]) is not before:
                raise Invalid(f"`update` must return a {before.__name__}, not {type(entries[0]).__name__}")
            new, text = encode_update(entries[0], old, text=stored.pack.text)
            key, pack, _ = filing.part_of(stored, positions, entries=[new], blob=None, text=text)
            puts = filing.refile(self.store.catalog, Stored(key, pack, 0), pack.entries, self.store.now())
            puts = [put._replace(new=True) for put in puts] + filing.without(stored, positions)
            return await self.store.commit(Change([stored], puts))

        await self
        search = self.finder.search([as_template(template)], TAKEABLE)
        changed: list[T] = await self.finder.get(search, 1, replace, deadline_of(timeout))
        return changed[0] if changed else None

    async def _matches(self, template: Template[Any], states: tuple[State, ...]) -> AsyncIterator[Match]:
        await self
        await self.finder.catch_up([template])
        async for match in Search(self.store, [template], lambda s: s.key.state in states).everything():
            yield match

    async def pages(self, template: Like[T]) -> AsyncIterator[list[T]]:
        async for match in self._matches(as_template(template), READABLE):
            yield match.entries

    async def contents(self, template: Like[T]) -> AsyncIterator[T]:
        """Every match that stays readable for the whole iteration, once. It is no snapshot."""
        async for entries in self.pages(template):
            for entry in entries:
                yield entry

    async def count(self, template: Like[Any]) -> int:
        """How many entries a `read` could return."""
        await self
        wanted = as_template(template)
        if not wanted.where:
            await self.finder.catch_up([wanted])
            family = self.store.catalog.family(wanted.kind)
            cells = {
                cell: count
                for cell, count in (await self.store.census(exact=True)).cells.items()
                if cell.state in READABLE and (not wanted.kind or token_name(cell.kind) in family)
            }
            if all(
                cell.mark == NONE and cell.state != State.SHARED for cell in cells
            ):  # no lease can have ended
                return sum(cells.values())
        return sum([len(page) async for page in self.pages(Template(wanted.kind, wanted.where, dict))])

    async def clear(self, template: Like[Any]) -> int:
        """Remove every match that nobody holds, delayed ones too, and return how many there were."""
        await self
        wanted = as_template(template)
        await self.finder.catch_up([wanted])
        search = self.finder.search([Template(wanted.kind, wanted.where, dict)], (*TAKEABLE, State.LATER))
        cleared = 0
        while entries := await self.finder.get(search, 20_000, self._remove, 0):
            cleared += len(entries)
        return cleared

    async def notify(self, template: Like[T]) -> AsyncListener[T]:
        """Listen for the matching entries that are written from now on."""
        await self
        return await AsyncListener(self.store, as_template(template)).start(self.finder)

    async def query(
        self, template: Like[Any], *processors: Callable[..., Any], timeout: Duration | None = None
    ) -> AsyncQuery:
        """The matches that exist and all that arrive, passed through the processors, and left in the space.

        It ends when none has come for `timeout`.
        """
        chain = chain_of(processors, timeout, sync=False)
        return AsyncQuery(await self.follow(template), chain, timeout)

    async def follow(self, template: Like[T]) -> AsyncListener[T]:
        """Like `notify`, but it begins with the matches that exist."""
        await self
        listener = await AsyncListener(self.store, as_template(template), existing=True).start(self.finder)
        await self.finder.catch_up([as_template(template)])
        return listener

    def dictionary(self, name: str) -> AsyncDictionary:
        return AsyncDictionary(self.store, name)

    def barrier(self, name: str, parties: int) -> AsyncBarrier:
        return AsyncBarrier(self.store, name, parties)

    def dataset(self, *source: Any, **options: Any) -> AsyncDataset:
        """As `Space.dataset`."""
        from tuplegrid_space.compute.async_dataset import AsyncDataset

        return AsyncDataset(self._blocking().dataset(*source, **options))

    async def run_sync(self, use: Callable[[Space], T]) -> T:
        """Call a function in a thread, with this space as a Space: for arrays, matrices and data streams."""
        await self
        return await asyncio.to_thread(use, self._blocking())

    def _blocking(self) -> Space:
        from tuplegrid_space.sync import Space

        return Space(self, asyncio.get_running_loop())

    async def status(self) -> SpaceStatus:
        """Each stage's queue, totals and replicas, as `tuplegrid status --json` shows them."""
        await self
        return await observe(self.store)

    def transaction(self) -> AsyncTransaction:
        return AsyncTransaction(self)

    async def feeder(self, pipeline: str, job: str | None = None, *, text: bool = False) -> Feeder:
        await self
        if pipeline not in self.store.catalog.pipelines:
            await self.store.refresh()
        inlet = Inlet(pipeline, self.store.catalog.route(pipeline).stations[0].queue, text=text)
        return Feeder(self.store, self._gate, inlet, job or new_id())

    async def submit(
        self,
        pipeline: str,
        entries: AnyEntry | Iterable[AnyEntry] | AsyncIterable[AnyEntry],
        *,
        timeout: Duration | None = None,
    ) -> AsyncJob:
        """Feed entries to a pipeline as one job, and return once they are all stored.

        Waits while the first queue is at its high watermark, and past `timeout` raises Full.
        """
        feeder = await self.feeder(pipeline)
        with submitting(feeder, job := self.job(feeder.job)):
            if isinstance(entries, AsyncIterable):
                await feeder.feed_stream(entries, timeout)
            else:
                for chunk in feeder.inlet.chunks(entries):
                    await feeder.feed(chunk, timeout)
            await feeder.seal()
        return job

    def job(self, id: str) -> AsyncJob:
        """A job by its id, from any client."""
        return AsyncJob(self.store, id)


async def _leave(_: list[Match]) -> None:
    return None


@contextmanager
def submitting(feeder: Feeder, job: object) -> Iterator[None]:
    """Tell the caller of a failed `submit` about the entries that were accepted before it failed."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Full):
            error.job, error.accepted = job, feeder.accepted
        elif feeder.accepted:
            error.add_note(f"The first {feeder.accepted:,} entries were accepted, as job {feeder.job}.")
        if feeder.accepted and feeder.barriers:
            error.add_note("Its gather stages wait until you call the job's `seal` or `cancel`.")
        raise
