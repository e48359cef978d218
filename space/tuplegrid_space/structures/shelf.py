"""Entries at fixed keys, which is what every shared structure is made of.

They change by the same commit as all others. Templates do not see them, and upkeep never moves them.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from tuplegrid_space.change import Change
from tuplegrid_space.errors import Conflict, Invalid
from tuplegrid_space.keys import NONE, Key, Phase, State, digest, new_id
from tuplegrid_space.pack import Pack, Put, Stored
from tuplegrid_space.store import Store


class Slot(NamedTuple):
    stored: Stored
    entry: msgspec.Raw | None

    def replaced_by(self, entry: msgspec.Raw | None, now: float) -> Change:
        puts = [] if entry is None else [Put(self.stored.key, Pack(new_id(), [0], now, [entry]), new=True)]
        return Change() if entry == self.entry else Change([self.stored], puts)


class Shelf:
    def __init__(self, store: Store, kind: str, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise Invalid(f"a {kind} needs a name, such as 'totals', not {name!r}")
        self.store = store
        self.pattern = Key(Phase.REST, State.FIXED, NONE, kind, NONE, NONE, NONE, digest(name))

    def key(self, id: str) -> Key:
        return self.pattern._replace(id=id)

    async def locate(self, id: str) -> Stored:
        """An empty key gives a pack with no entries, and taking that checks that the key is still empty."""
        await self.store.open()
        record = await self.store.bucket.last(str(self.key(id)))
        return await self.store.unpack(record) or Stored(self.key(id), Pack("", [], 0), record.seq)

    async def get(self, id: str) -> Slot:
        while True:
            stored = await self.locate(id)
            with suppress(Conflict):  # a large one was replaced while it was being read
                return Slot(stored, next(iter(await self.store.entries(stored)), None))

    async def swap(self, id: str, update: Callable[[msgspec.Raw | None], msgspec.Raw | None]) -> None:
        """`update` is called again if another client changes the entry first."""
        pause = 0.002
        while True:
            slot = await self.get(id)
            change = slot.replaced_by(update(slot.entry), self.store.now())
            if not change.takes or await self.store.commit_if_current(change):
                return
            await asyncio.sleep(random.uniform(0, pause := min(pause * 2, 0.1)))

    async def contents(self) -> list[Stored]:
        """Each key that is there throughout, once, as it was at some moment meanwhile."""
        latest: dict[str, Stored | None] = {}
        cursor = 0
        await self.store.open()
        while records := await self.store.bucket.page(str(self.pattern), cursor):
            latest.update([(record.key, await self.store.unpack(record)) for record in records])
            cursor = records[-1].seq
        if self.store.bucket.link.clustered:  # a replica that is behind shows keys whose markers are gone
            for key in latest.keys() - await self.store.bucket.some_keys(str(self.pattern)):
                latest[key] = await self.store.get(Key.parse(key))
        return [stored for stored in latest.values() if stored]

    async def remove(self, packs: list[Stored]) -> None:
        """Except those that have changed since."""
        await asyncio.gather(*(self.store.commit_if_current(Change([stored])) for stored in packs))
