"""Hands the packs of one lane to the replicas that ask for them.

The consumer behind it only spreads the work: nothing is acked, and it can be lost and made anew at any
time. A worker commits or locks what it is handed within moments, so a pack that is still there after a
few seconds was lost on the way or handed to a worker that has died, and `tidy` puts it back.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Container
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
from nats.aio.msg import Msg

from tuplegrid_space.foreign import set_aside
from tuplegrid_space.keys import Key, Phase, State, digest
from tuplegrid_space.link import NoReply, Refused
from tuplegrid_space.messages import HEADER, Record
from tuplegrid_space.pack import Stored, parse
from tuplegrid_space.store import Store
from tuplegrid_space.upkeep import rewrite_one, struck

_PULL_SECONDS = 1.0
_ABANDONED_AFTER = 5.0
_LOST_AFTER = 2.0
"""In place of that, soon after an outage, which has lost some deliveries and taken time enough."""
_UNUSED_SECONDS = 30


class Feed:
    def __init__(
        self,
        store: Store,
        lane: str,
        receive: Callable[[Stored], object],
        wake: Callable[[], object],
        state: State = State.READY,
    ) -> None:
        self._store = store
        self._receive = receive
        self._wake = wake
        self._pattern = Key(Phase.WORK, state, lane)
        self._prefix = f"e.{Phase.WORK}.{state}.{lane}."
        self._consumer = f"{store.bucket.stream}.{state}-{digest(lane)}"  # a name has at most 255 bytes
        self._inbox = store.bucket.link.new_inbox()
        self._exists = False
        self._asked = 0
        self._asked_until = 0.0
        self._floor = 0
        self._untidy = True
        self._handed_out: deque[tuple[float, int]] = deque()
        self._knows_through = math.inf
        """A sequence number after which the consumer has just said that there is nothing."""
        self._unknown = 0
        """That of a pack which was there all the same."""
        self._tidied_through = store.now()
        """What was handed out before this time has been seen to."""
        if state == State.READY:
            store.swept += (self._prefix,)

    def listening(self) -> AbstractAsyncContextManager[None]:
        return self._store.bucket.link.subscribed([self._inbox], self._on_message, self._on_gap, drain=True)

    def _on_gap(self) -> None:
        self._asked = 0
        self._wake()

    def _on_message(self, message: Msg) -> None:
        if not message.reply:  # a status: the pull has expired, or found no consumer
            headers = message.headers or {}
            self._asked -= int(headers.get("Nats-Pending-Messages", self._asked))
            if headers.get("Status") != "408":
                self._exists = self._exists and headers.get("Description") == "Leadership Change"
                self._store.committer.note_missed_work()
        else:
            self._asked -= 1
            self._untidy = True
            ack = message.reply.split(".")  # in its short form, or with a domain and account
            key = message.subject.removeprefix(self._store.bucket.prefix)
            self._deliver(
                Record(key, int(ack[5 if len(ack) == 9 else 7]), message.data), message.headers or {}
            )
        self._wake()

    def _deliver(self, record: Record, headers: Container[str]) -> None:
        with suppress(ValueError):
            if HEADER in headers:
                if record.data:
                    self._receive(parse(*record))
                return
        self._store.in_background(set_aside(self._store.bucket, record))

    async def ask(self, wanted: int) -> None:
        """See that about this many packs are on order."""
        now, link = time.monotonic(), self._store.bucket.link
        if self._asked < 0 or now > self._asked_until:
            if self._asked > 0:
                self._exists = False
                self._store.committer.note_missed_work()
            self._asked = 0
        if self._asked * 2 >= wanted or not link.connected:
            return
        with suppress(NoReply):
            if not self._exists:
                await self._create()
            pull = msgspec.json.encode({"batch": wanted - self._asked, "expires": int(_PULL_SECONDS * 1e9)})
            self._asked, self._asked_until = wanted, time.monotonic() + 2 * _PULL_SECONDS
            await link.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer}", pull, reply=self._inbox)

    async def _create(self) -> None:
        bucket = self._store.bucket
        config = {
            "durable_name": self._consumer.partition(".")[2],
            "filter_subject": f"{bucket.prefix}{self._prefix}>",
            "ack_policy": "none",
            "mem_storage": True,  # a file would be synced with every commit, for a position that nothing relies on
            "max_waiting": 10_000,
            "inactive_threshold": _UNUSED_SECONDS * 10**9,  # so that a deleted stage leaves no consumer
        }
        request = msgspec.json.encode({"stream_name": bucket.stream, "config": config})
        await bucket.link.request_json(f"$JS.API.CONSUMER.CREATE.{self._consumer}", request)
        self._exists = True

    async def tidy(self, occupied: bool, in_hand: Container[int] = ()) -> None:
        """Erase the markers at the head of the lane with one purge, and put back abandoned packs."""
        if not (occupied or self._untidy):
            return
        self._untidy = False
        bucket, (handed_out_at, abandoned) = self._store.bucket, await self._abandoned_through()
        left: list[Stored] = []
        floor, cursor, page, unknown = self._floor, self._floor, 1, 0
        while records := await bucket.page(str(self._pattern), cursor, page):
            live = [record for record in records if record.data]
            unknown = unknown or next((r.seq for r in live if r.seq > self._knows_through), 0)
            if floor == cursor:
                floor = live[0].seq - 1 if live else records[-1].seq
            for record in live:
                if (
                    record.seq <= abandoned
                    and record.seq not in in_hand
                    and (stored := await self._store.unpack(record))
                ):
                    left.append(stored)
            if live and records[-1].seq > abandoned:
                self._untidy = True
                break
            cursor, page = records[-1].seq, 1000
        if unknown and unknown == self._unknown and bucket.link.clustered:
            await self._move_to_the_leader()
        self._unknown = unknown
        if left:
            self._store.in_background(self._put_back(left, since=self._tidied_through))
        self._tidied_through = max(self._tidied_through, handed_out_at)
        if floor > self._floor:
            # Spelt narrower than the consumer's filter: a purge of all that it covers resets the consumer.
            await bucket.purge(str(self._pattern), floor, wait=True)
            self._floor = floor

    async def _move_to_the_leader(self) -> None:
        """A consumer can be led by a server whose copy of the stream is stuck, and then hands out nothing."""
        bucket = self._store.bucket
        with suppress(Refused, NoReply):  # another replica was first, or an election is on
            placement = {"preferred": (await bucket.info())["cluster"].get("leader", "")}
            await bucket.link.request_json(
                f"$JS.API.CONSUMER.LEADER.STEPDOWN.{self._consumer}",
                msgspec.json.encode({"placement": placement}),
            )

    async def _put_back(self, packs: list[Stored], since: float) -> None:
        """Packs that are struck twice run one entry at a time, so a strike is only for want of another cause."""
        store, stations = self._store, self._store.catalog.stations.items()
        stages = {stage for stage, station in stations if station.queue.id in self._pattern.queues}
        if max(store.committer.missed_at, (await store.census()).missed_at(stages)) > since:
            await store.release(packs)
        else:
            await asyncio.gather(*(rewrite_one(store, stored, struck) for stored in packs))

    async def _abandoned_through(self) -> tuple[float, int]:
        """A moment a few seconds ago, since which the server was in reach, and how far the consumer had got."""
        link, now = self._store.bucket.link, self._store.now()
        try:
            info = await link.request_json(f"$JS.API.CONSUMER.INFO.{self._consumer}", b"")
            self._handed_out.append((now, delivered := info["delivered"]["stream_seq"]))
            self._knows_through = math.inf if info["num_pending"] else delivered
        except (Refused, NoReply):
            self._handed_out.clear()
            self._knows_through = math.inf
        wait = _LOST_AFTER if self._store.committer.missed_at > self._tidied_through else _ABANDONED_AFTER
        through = (0.0, 0)
        while self._handed_out and self._handed_out[0][0] < now - wait:
            through = self._handed_out.popleft()
        return through if link.steady_for > wait else (0, 0)
