"""Reads and takes that wait: they sleep on a subscription, and keep the space tended while they do."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from tuplegrid_space.bucket import CATALOG
from tuplegrid_space.census import Census
from tuplegrid_space.errors import Conflict, Unavailable
from tuplegrid_space.keys import Key, State, token_name
from tuplegrid_space.pack import Stored
from tuplegrid_space.search import TAKEABLE, Match, Search
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for
from tuplegrid_space.template import Template, canonical
from tuplegrid_space.upkeep import tend

Claim = Callable[[list[Match]], Awaitable[list[Stored] | None]]
"""Commits what a read or take does to its matches, and returns the packs written; None if it changes nothing."""

_NEED_UPKEEP = [str(Key(state=state)) for state in (State.LATER, State.HELD, State.SHARED, State.MANIFEST)]


class Finder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._searches: WeakValueDictionary[Any, Search] = WeakValueDictionary()
        self._keep_recent = lru_cache(64)(lambda search: search)
        self._waiters = 0
        self._tender: asyncio.Task[None] | None = None

    def search(self, templates: Sequence[Template[Any]], states: tuple[State, ...]) -> Search:
        """The same one for the same question, so that its cursor and its line of waiters are shared."""
        key = (states, *((each.kind, canonical(each.where), each.cls) for each in templates))
        if not (search := self._searches.get(key)):
            search = self._searches[key] = Search(
                self._store, templates, lambda s: s.key.state in states, for_taking=states == TAKEABLE
            )
        return self._keep_recent(search)  # type: ignore[no-any-return]

    async def catch_up(self, templates: Sequence[Template[Any]]) -> Census:
        """Bring out whatever should be visible by now: new subtypes, ended delays, dead clients' entries."""
        _, census = await asyncio.gather(self._store.refresh(), self._store.census(exact=True))
        kinds = {kind for each in templates for kind in self._store.catalog.family(each.kind)}
        await tend(
            self._store, census, lambda cell: "" in kinds or token_name(cell.kind) in kinds, reading=True
        )
        return census

    async def get(self, search: Search, limit: int, claim: Claim, deadline: float) -> list[Any]:
        if entries := await self._attempt(search, limit, claim):
            return entries
        await self.catch_up(search.templates)
        if time.monotonic() >= deadline:
            return await self._attempt(search, limit, claim)
        with self.tending():
            if not await _acquire(search.first_in_line, deadline):
                return []
            try:
                return await self._wait(search, limit, claim, deadline)
            finally:
                search.first_in_line.release()

    async def get_if_exists(
        self, search: Search, blockers: Search, claim: Claim, deadline: float
    ) -> list[Any]:
        """Waits only while `blockers` finds matches that others hold."""
        if entries := await self.get(search, 1, claim, 0):
            return entries
        with self.tending():
            return await self._wait(search, 1, claim, deadline, blockers)

    async def _wait(
        self, search: Search, limit: int, claim: Claim, deadline: float, blockers: Search | None = None
    ) -> list[Any]:
        while True:
            patterns = search.patterns()
            async with self._store.bucket.changes([CATALOG, *patterns]) as changed:
                while not (entries := await self._attempt(search, limit, claim)):
                    if await self._store.refresh() or patterns != search.patterns():
                        break  # there may be a new subtype to listen for
                    if blockers and not await blockers.find(1) and not changed.is_set():
                        return []
                    if time.monotonic() >= deadline or not await wait_for(
                        changed, deadline - time.monotonic()
                    ):
                        return []
                    changed.clear()
                if entries:
                    return entries

    async def _attempt(self, search: Search, limit: int, claim: Claim) -> list[Any]:
        async with search.looking:
            while matches := await search.find(limit):
                with suppress(Conflict):  # the next look finds out which pack was lost
                    if (written := await claim(matches)) is not None:
                        search.consumed(matches, written)
                    return [entry for match in matches for entry in match.entries]
        return []

    @contextmanager
    def tending(self) -> Iterator[None]:
        """Meanwhile, delays and dead clients' holds end on time even if nobody else sees to them."""
        self._waiters += 1
        self._tender = self._tender or asyncio.create_task(self._tend())
        try:
            yield
        finally:
            self._waiters -= 1
            if not self._waiters:
                self._tender.cancel()
                self._tender = None

    async def _tend(self) -> None:
        store = self._store
        while True:
            await asyncio.sleep(0.05)
            with suppress(Unavailable):
                async with store.bucket.changes(_NEED_UPKEEP) as changed:
                    due = await tend(store, await store.census(exact=True))
                    await wait_for(changed, due - store.now())


async def _acquire(lock: asyncio.Lock, deadline: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(min(deadline - time.monotonic(), 1e9)):
            return await lock.acquire()
    return False
