"""Ordered groups. Their entries are parked in arrival order, and only the one whose turn it is is ready.

A turn is a key that exists for as long as that entry does, through retries and crashes. It is created
with a check that it does not exist, so a group never has two.
"""

from __future__ import annotations

from tuplegrid_space import filing
from tuplegrid_space.change import Change
from tuplegrid_space.keys import Key, Phase, State
from tuplegrid_space.messages import Write
from tuplegrid_space.store import Store


class Turns:
    def __init__(self, store: Store, lane: str) -> None:
        self._store = store
        self._lane = lane
        self._again: dict[str, bool] = {}
        """The groups being advanced, and whether each has been asked for again meanwhile."""

    def advance_soon(self, group: str) -> None:
        """Give the group's oldest entry its turn, unless another has it."""
        if group not in self._again:
            self._store.in_background(self._advance_while_asked(group))
        self._again[group] = True

    async def _advance_while_asked(self, group: str) -> None:
        try:
            while self._again[group]:
                self._again[group] = False
                await self._advance(group)
        finally:
            del self._again[group]

    async def _advance(self, group: str) -> None:
        store, waiting = self._store, Key(Phase.WORK, State.PARKED, self._lane, group=group)
        while not (turn := await store.bucket.last(f"n.turn.{group}")).data:
            if not (oldest := await anext(store.scan(waiting, page=1), None)):
                return
            ready = filing.freed(filing.whole(oldest[0], turn=turn.key), store.now())
            if await store.commit_if_current(
                Change(oldest, [ready], notes=[Write(turn.key, b"taken", turn.seq)])
            ):
                return

    async def advance_all(self) -> None:
        """For the groups whose last entry left without a worker seeing to the next."""
        seen: set[str] = set()
        async for packs in self._store.scan(Key(Phase.WORK, State.PARKED, self._lane)):
            for group in {stored.key.group for stored in packs} - seen:
                seen.add(group)
                self.advance_soon(group)
