"""Transactions. A take or read locks its entry in the store at once; writes wait in the client until commit."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from tuplegrid_space import filing, limits
from tuplegrid_space.change import Change
from tuplegrid_space.durations import Duration
from tuplegrid_space.entry import AnyEntry
from tuplegrid_space.errors import Conflict, Full, Invalid, TuplegridError
from tuplegrid_space.filing import Drafts
from tuplegrid_space.holders import holder_id
from tuplegrid_space.job import AsyncJob
from tuplegrid_space.keys import Key, State, new_id
from tuplegrid_space.operations import Operations
from tuplegrid_space.pack import Put, Stored
from tuplegrid_space.search import READABLE, TAKEABLE, Match, Search, select
from tuplegrid_space.template import Like, Template, as_template

if TYPE_CHECKING:
    from tuplegrid_space.space import AsyncSpace

_LOST = "the transaction lost an entry that it held (it was silent for too long, or the entry was cancelled)"


class AsyncTransaction(Operations):
    """All of it happens, or none. As a context manager it commits on exit, and aborts on an exception."""

    def __init__(self, space: AsyncSpace, holder: str | None = None) -> None:
        """With `holder`, it is part of a stage's commit, and the worker keeps its locks alive."""
        self.space = space
        self._store = space.store
        self._holder = holder or holder_id(self._store.committer.client, new_id())
        self._keeps_alive = holder is None
        self._taken: list[Stored] = []
        self._read: list[Key] = []
        self._written: list[Drafts] = []
        self._open = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type:
            await self.abort()
        elif self._open and self._keeps_alive:
            await self.commit()

    def _check_open(self) -> None:
        if not self._open:
            raise Invalid("this transaction has already ended")

    async def write(
        self, entry: AnyEntry, *, kind: str | None = None, lease: Duration | None = None, delay: Duration = 0
    ) -> None:
        """Others see it once the transaction commits, and its lease and delay count from then."""
        await self.write_many([entry], kind=kind, lease=lease, delay=delay)

    async def write_drafts(self, drafts: list[Drafts]) -> None:
        self._check_open()
        self._written += drafts

    async def submit(self, pipeline: str, entries: AnyEntry | Iterable[AnyEntry]) -> AsyncJob:
        """Feed a pipeline one job, whole, when the transaction commits. It does not wait at the watermark."""
        feeder = await self.space.feeder(pipeline)
        inlet = feeder.inlet
        drafts = [each for chunk in inlet.chunks(entries) for each in inlet.drafts(chunk, feeder.job)]
        await self.write_drafts([*drafts, *feeder.barriers])
        return AsyncJob(self._store, feeder.job, is_pending=lambda: self._open)

    async def _get(
        self, templates: list[Template[Any]], limit: int, deadline: float, *, take: bool, if_exists: bool
    ) -> list[Any]:
        self._check_open()
        own = self._from_own_writes(templates, limit, take)
        if len(own) == limit:
            return own
        await self.space
        limits.COMMIT_KEYS.check(len(self._taken) + len(self._read) + 1)
        if self._keeps_alive:
            self._store.committer.holds.add(self._holder)
        finder, claim = self.space.finder, self._lock_taken if take else self._lock_read
        search = finder.search(templates, TAKEABLE if take else READABLE)
        if take and self._read:
            search = Search(self._store, templates, self._may_take)
        if if_exists:
            return await finder.get_if_exists(
                search, Search(self._store, templates, self._is_held), claim, deadline
            )
        return own + await finder.get(search, limit - len(own), claim, 0 if own else deadline)

    async def count(self, template: Like[Any]) -> int:
        """How many entries a `read` in this transaction could return."""
        wanted = as_template(template)
        return await self.space.count(wanted) + len(self._from_own_writes([wanted], sys.maxsize, take=False))

    def _may_take(self, stored: Stored) -> bool:
        return stored.key.state in TAKEABLE or stored.pack.readers == [self._holder]

    def _is_held(self, stored: Stored) -> bool:
        return stored.key.state in (State.HELD, State.SHARED) and stored.key.mark != self._holder

    def _from_own_writes(self, templates: list[Template[Any]], limit: int, take: bool) -> list[Any]:
        found: list[Any] = []
        for drafts in self._written:
            if not drafts.delay and len(found) < limit:
                catalog = self._store.catalog.learn(drafts.schema)
                chosen = dict(
                    islice(select(catalog, templates, drafts.schema.kind, drafts.entries), limit - len(found))
                )
                found += chosen.values()
                if take:
                    drafts.entries = [entry for i, entry in enumerate(drafts.entries) if i not in chosen]
        return found

    async def _lock(self, matches: list[Match], locked: list[Put]) -> list[Stored]:
        rest = [put for match in matches for put in filing.without(match.stored, match.positions)]
        locking = asyncio.create_task(self._store.commit(Change([m.stored for m in matches], locked + rest)))

        async def unlock() -> None:
            with suppress(Conflict):
                written = (await locking)[: len(locked)]
                taken = [stored for stored in written if stored.key.state == State.HELD]
                await self._store.release(taken, [(s.key, self._holder) for s in written if s not in taken])

        try:
            return await asyncio.shield(locking)
        except asyncio.CancelledError:  # the caller will never see these entries, so they must not stay taken
            self._store.in_background(unlock())
            raise

    async def _lock_taken(self, matches: list[Match]) -> list[Stored]:
        locked = [filing.held(filing.part_of(m.stored, m.positions), self._holder) for m in matches]
        written = await self._lock(matches, locked)
        self._taken += written[: len(locked)]
        self._read = [key for key in self._read if all(key != match.stored.key for match in matches)]
        return written

    async def _lock_read(self, matches: list[Match]) -> list[Stored] | None:
        ((stored, positions, _, _),) = matches
        if self._holder in stored.pack.readers:
            return None
        readers = [*stored.pack.readers, self._holder]
        written = await self._lock(matches, [filing.shared(filing.part_of(stored, positions), readers, 0)])
        self._read.append(written[0].key)
        return written

    async def prepare(self) -> Change:
        """The change that committing makes."""
        if not self._open:
            return Change()
        drafts = [drafts for drafts in self._written if drafts.entries]
        return Change(list(self._taken), drafts=drafts, reads=[(key, self._holder) for key in self._read])

    async def commit(self) -> None:
        """Raises Conflict, having changed nothing, if the transaction has lost an entry that it held."""
        self._check_open()
        if not self._keeps_alive:
            raise Invalid("a context's transaction commits with its stage, when the handler returns")
        try:
            if (change := await self.prepare()) != Change():
                await self.space
                await self._store.commit(change)
        except (Conflict, Invalid, Full) as error:
            await self.abort()
            raise Conflict(_LOST) if isinstance(error, Conflict) else error from None
        finally:
            self._end()

    async def abort(self) -> None:
        """Give back what was taken, and forget what was written."""
        try:
            change = await self.prepare()
            with suppress(TuplegridError):  # upkeep frees whatever this could not, once the holder has ended
                await self._store.release(change.takes, change.reads)
        finally:
            self._end()

    def _end(self) -> None:
        self._open = False
        if self._holder in self._store.committer.holds:
            self._store.committer.holds.remove(self._holder)
            self._store.committer.announce()
