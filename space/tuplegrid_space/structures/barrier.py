"""A named barrier: clients wait at it until enough of them have come."""

from __future__ import annotations

import asyncio
import time

import msgspec

from tuplegrid_space.durations import Duration, deadline_of
from tuplegrid_space.entry import encode
from tuplegrid_space.errors import Invalid
from tuplegrid_space.keys import new_id
from tuplegrid_space.store import Store
from tuplegrid_space.structures.shelf import Shelf
from tuplegrid_space.tasks import wait_for

_ID = "waiting"
_LOOK_SECONDS = 5.0


class _Waiting(msgspec.Struct):
    parties: int
    arrived: list[str]


class AsyncBarrier:
    """It can be used again and again. Between rounds it has no entry."""

    def __init__(self, store: Store, name: str, parties: int) -> None:
        if not isinstance(parties, int) or parties < 1:
            raise Invalid(f"a barrier is for 1 or more parties, not {parties!r}")
        self.name, self.parties = name, parties
        self._shelf = Shelf(store, "Barrier", name)

    def _arrived(self, entry: msgspec.Raw | None) -> list[str]:
        waiting = msgspec.json.decode(entry, type=_Waiting) if entry else _Waiting(self.parties, [])
        if waiting.parties != self.parties:
            raise Invalid(f"others wait at {self.name!r} for {waiting.parties} parties, not {self.parties}")
        return waiting.arrived

    def _entry(self, arrived: list[str]) -> msgspec.Raw | None:
        return (
            encode({"parties": self.parties, "arrived": arrived}) if 0 < len(arrived) < self.parties else None
        )

    async def wait(self, timeout: Duration | None = None) -> None:
        """Return when all parties have come. One that gives up raises TimeoutError, and no longer counts."""
        deadline, me, shelf = deadline_of(timeout), new_id(), self._shelf
        await shelf.store.open()
        async with shelf.store.bucket.changes([str(shelf.key(_ID))]) as changed:
            try:
                await shelf.swap(_ID, lambda entry: self._entry([*self._arrived(entry), me]))
                while me.encode() in bytes((await shelf.get(_ID)).entry or b""):
                    if time.monotonic() >= deadline and await self._leave(me):
                        raise TimeoutError(f"not all {self.parties} parties came to {self.name!r} in time")
                    await wait_for(changed, min(deadline - time.monotonic(), _LOOK_SECONDS))
                    changed.clear()
            except asyncio.CancelledError:
                shelf.store.in_background(self._leave(me))
                raise

    async def _leave(self, me: str) -> bool:
        """False if the barrier has opened meanwhile."""
        was_waiting = False

        def without_me(entry: msgspec.Raw | None) -> msgspec.Raw | None:
            nonlocal was_waiting
            was_waiting = me.encode() in bytes(entry or b"")
            return (
                self._entry([each for each in self._arrived(entry) if each != me]) if was_waiting else entry
            )

        await self._shelf.swap(_ID, without_me)
        return was_waiting
