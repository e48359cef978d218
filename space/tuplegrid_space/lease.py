"""The right to keep one written entry in the space, or to end it."""

from __future__ import annotations

from tuplegrid_space import filing
from tuplegrid_space.catalog import Kind
from tuplegrid_space.change import Change
from tuplegrid_space.durations import Duration, seconds
from tuplegrid_space.errors import LeaseExpired
from tuplegrid_space.keys import Key, State, token_name
from tuplegrid_space.pack import Stored
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for
from tuplegrid_space.upkeep import tend


class AsyncLease:
    """While a transaction or a running handler holds the entry, both methods wait to see what becomes of it."""

    def __init__(self, store: Store, key: Key) -> None:
        self._store = store
        self._key = key

    async def renew(self, duration: Duration | None) -> None:
        """Keep the entry for this long from now, or with None for ever. Raises LeaseExpired if it is gone."""
        length = None if duration is None else seconds(duration, "a lease")
        while True:
            stored, now = await self._find(), self._store.now()
            renewed = filing.freed(filing.whole(stored, expires=0 if length is None else now + length), now)
            if await self._store.commit_if_current(Change([stored], [renewed])):
                self._key = renewed.key
                return

    async def cancel(self) -> None:
        """Remove the entry. Raises LeaseExpired if it is gone."""
        while True:
            if await self._store.commit_if_current(Change([await self._find()])):
                return

    async def _find(self) -> Stored:
        stored = await self._store.get(self._key) or await self._follow()
        while stored and stored.key.state in (State.HELD, State.SHARED):
            async with self._store.bucket.changes([str(stored.key)]) as changed:
                await tend(self._store, await self._store.census(), lambda cell: cell.kind == self._key.kind)
                if await self._store.confirm(stored):
                    await wait_for(changed, 1)
            stored = await self._follow()
        if not stored or stored.key.state == State.DEAD or stored.pack.expired(self._store.now()):
            raise LeaseExpired("the entry has expired, or has been taken")
        return stored

    async def _follow(self) -> Stored | None:
        """Wherever the entry has moved, it has kept its kind and its id."""
        for width in self._store.catalog.kinds.get(token_name(self._key.kind), Kind()).widths:
            async for packs in self._store.scan(
                Key(kind=self._key.kind, indexed=("*",) * width, id=self._key.id), page=1
            ):
                if await self._store.confirm(packs[0]):
                    return packs[0]
        return None
