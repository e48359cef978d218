"""Brings a replica the ready packs of one lane, and makes up for what the lane's consumer gets wrong.

A worker commits or locks what it is handed within moments. So a pack that is still there after a few seconds
was lost on the way or handed to a worker that has died, and is put back. On a cluster a consumer can also be
without a leader, or be led by a server whose copy of the stream is stuck. The lane is then read without it.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress

from tuplegrid_space.consumer import Consumer
from tuplegrid_space.keys import Key, Phase, State
from tuplegrid_space.pack import Stored
from tuplegrid_space.store import Store
from tuplegrid_space.upkeep import rewrite_one, struck

_ABANDONED_AFTER = 5.0
_LOST_AFTER = 2.0
"""In place of that, soon after an outage, which has lost some deliveries and taken time enough."""
_READ_SECONDS = 1.0


class Feed:
    def __init__(
        self, store: Store, lane: str, receive: Callable[[Stored, bool], object], wake: Callable[[], object]
    ) -> None:
        """`receive` is told too whether other replicas may have been given the same pack."""
        self.consumer = Consumer(store, State.READY, lane, self._on_delivery, wake)
        self._store = store
        self._receive = receive
        self._wake = wake
        self._pattern = Key(Phase.WORK, State.READY, lane)
        self._floor = 0
        self._untidy = True
        self._tidied_after = 0
        """The last delivery before the last look."""
        self._positions: deque[tuple[float, int]] = deque()
        """When the consumer had got how far."""
        self._tidied_through = store.now()
        """What was handed out before this time has been seen to."""
        self._withheld = 0
        """The first pack that the consumer had not handed out, at the last look with a pull open."""
        self._cursor: int | None = None
        """While the consumer is out of order, how far the lane has been read without it."""
        store.swept += (self.consumer.prefix,)

    def _on_delivery(self, stored: Stored) -> None:
        self._cursor = None
        self._receive(stored, False)

    async def ask(self, wanted: int) -> None:
        await self.consumer.ask(wanted)
        if (cursor := self._cursor) is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                packs = await anext(self._store.scan(self._pattern, cursor, page=2 * wanted), None)
            if packs and self._cursor == cursor:
                for stored in packs[:wanted]:
                    self._untidy, self._cursor = True, stored.seq
                    self._receive(stored, True)
                self._wake()

    async def tidy(self, occupied: bool, in_hand: Container[int] = ()) -> None:
        """Erase the markers at the head of the lane with one purge, and see to packs that nobody is running."""
        if not (occupied or self._untidy or self.consumer.last_delivered != self._tidied_after):
            self._cursor = None  # on an empty lane nothing would show that the consumer is well again
            return
        self._untidy, self._tidied_after = False, self.consumer.last_delivered
        bucket, position = self._store.bucket, await self._note_position()
        handed_out_at, abandoned = self._abandoned_through()
        left: list[Stored] = []
        floor, cursor, page, waiting = self._floor, self._floor, 1, 0
        while records := await bucket.page(str(self._pattern), cursor, page):
            live = [record for record in records if record.data]
            if floor == cursor:
                floor = live[0].seq - 1 if live else records[-1].seq
            for record in live:
                if record.seq > position:
                    waiting = waiting or record.seq
                elif (
                    record.seq <= abandoned
                    and record.seq not in in_hand
                    and (stored := await self._store.unpack(record))
                ):
                    left.append(stored)
            if live and records[-1].seq > abandoned:
                self._untidy = True
                break
            cursor, page = records[-1].seq, 1000
        if self.consumer.on_order > 0:
            self._note_withheld(waiting)
        if left:
            self._store.in_background(self._put_back(left, since=self._tidied_through))
        self._tidied_through = max(self._tidied_through, handed_out_at)
        if floor > self._floor:
            # Spelt narrower than the consumer's filter: a purge of all that it covers resets the consumer.
            await bucket.purge(str(self._pattern), floor, wait=True)
            self._floor = floor

    async def _note_position(self) -> int:
        now, position = self._store.now(), await self.consumer.position()
        if not self._positions or position != self._positions[-1][1]:
            self._cursor = None  # it is at work again, if only for other replicas
        self._positions.append((now, position))
        return position

    def _note_withheld(self, seq: int) -> None:
        if seq and seq == self._withheld:
            self._cursor = seq - 1
            self._wake()
        self._withheld = seq

    def _abandoned_through(self) -> tuple[float, int]:
        """A moment a few seconds ago, since which the server was in reach, and how far the consumer had got."""
        store, through = self._store, (0.0, 0)
        wait = _LOST_AFTER if store.committer.missed_at > self._tidied_through else _ABANDONED_AFTER
        while self._positions and self._positions[0][0] < store.now() - wait:
            through = self._positions.popleft()
        return through if store.bucket.link.steady_for > wait else (0, 0)

    async def _put_back(self, packs: list[Stored], since: float) -> None:
        """Packs that are struck twice run one entry at a time, so a strike is only for want of another cause."""
        store, stations = self._store, self._store.catalog.stations.items()
        stages = {stage for stage, station in stations if station.queue.id in self._pattern.queues}
        if max(store.committer.missed_at, (await store.census()).missed_at(stages)) > since:
            await store.release(packs)
        else:
            await asyncio.gather(*(rewrite_one(store, stored, struck) for stored in packs))
