"""The right to keep one written entry in the space, or to end it."""

from __future__ import annotations

import time

from tuplegrid_space import filing
from tuplegrid_space.catalog import Kind
from tuplegrid_space.change import Change
from tuplegrid_space.durations import Duration, deadline_of, lease_seconds
from tuplegrid_space.errors import LeaseExpired
from tuplegrid_space.keys import Key, State, token_name
from tuplegrid_space.pack import Stored
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for
from tuplegrid_space.upkeep import tend


class AsyncLease:
    """While a transaction or a running handler holds the entry, `renew` and `cancel` wait to see what becomes of it."""

    def __init__(self, store: Store, key: Key, expires: float = 0) -> None:
        self._store = store
        self._key = key
        self._expires = expires

    async def renew(self, duration: Duration | None) -> None:
        """Keep the entry for this long from now, or with None for ever. Raises LeaseExpired if it is gone."""
        length = lease_seconds(duration)
        while True:
            stored, now = await self._find(), self._store.now()
            renewed = filing.retimed(stored, now, expires=0 if length is None else now + length)
            if await self._store.commit_if_current(Change([stored], [renewed])):
                self._key, self._expires = renewed.key, renewed.pack.expires
                return

    async def cancel(self) -> None:
        """Remove the entry. Raises LeaseExpired if it is gone."""
        while True:
            if await self._store.commit_if_current(Change([await self._find()])):
                return

    async def wait_taken(self, timeout: Duration | None = None) -> bool:
        """Wait until a taker or a stage has committed to the entry's removal, and say whether one has.

        Raises LeaseExpired if it is a dead letter, or if its lease ends before it is seen to be gone.
        """
        store, deadline = self._store, deadline_of(timeout)
        while stored := await store.get(self._key) or await self._follow():
            if stored.key.state == State.DEAD:
                raise LeaseExpired(
                    f"the entry is a dead letter: {stored.pack.failure and stored.pack.failure.error}"
                )
            self._key = stored.key
            if stored.pack.expired(store.now()) and stored.key.state != State.HELD:
                break
            if (left := deadline - time.monotonic()) <= 0:
                return False
            async with store.bucket.changes([str(stored.key)]) as changed:
                if await store.confirm(stored):
                    await wait_for(changed, min(left, 1))
        if 0 < self._expires <= store.now() and self._key.state != State.HELD:
            raise LeaseExpired("the entry's lease has ended")
        return True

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
