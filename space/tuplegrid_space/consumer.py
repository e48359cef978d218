"""The pull consumer that the replicas of a stage share for one lane.

It only spreads the work: nothing is acked, and it can be lost and made anew at any time.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Container
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import msgspec
from nats.aio.msg import Msg

from tuplegrid_space.foreign import set_aside
from tuplegrid_space.keys import Phase, State, digest
from tuplegrid_space.link import NoReply, Refused
from tuplegrid_space.messages import HEADER, Record
from tuplegrid_space.pack import Stored, parse
from tuplegrid_space.store import Store

_PULL_SECONDS = 1.0
_UNUSED_SECONDS = 30


class Consumer:
    def __init__(
        self,
        store: Store,
        state: State,
        lane: str,
        receive: Callable[[Stored], object],
        wake: Callable[[], object],
    ) -> None:
        self.prefix = f"e.{Phase.WORK}.{state}.{lane}."
        self.on_order = 0
        """How many packs have been asked for and have not come."""
        self.last_delivered = 0
        """The sequence number of the last message that came to this replica, which may be a marker."""
        self._store = store
        self._receive = receive
        self._wake = wake
        self._durable = f"{state}-{digest(lane)}"  # a name has at most 255 bytes
        self.name = f"{store.bucket.stream}.{self._durable}"
        self._inbox = store.bucket.link.new_inbox()
        self._exists = False
        self._due_by = 0.0

    def listening(self) -> AbstractAsyncContextManager[None]:
        return self._store.bucket.link.subscribed([self._inbox], self._on_message, self._on_gap, drain=True)

    def _on_gap(self) -> None:
        self.on_order = 0
        self._wake()

    def _on_message(self, message: Msg) -> None:
        if not message.reply:  # a status: the pull has expired, or found no consumer
            headers = message.headers or {}
            self.on_order -= int(headers.get("Nats-Pending-Messages", self.on_order))
            if headers.get("Status") != "408":
                self._exists = self._exists and headers.get("Description") == "Leadership Change"
                self._store.committer.note_missed_work()
        else:
            self.on_order -= 1
            ack = message.reply.split(".")  # in its short form, or with a domain and account
            self.last_delivered = int(ack[5 if len(ack) == 9 else 7])
            key = message.subject.removeprefix(self._store.bucket.prefix)
            self._deliver(Record(key, self.last_delivered, message.data), message.headers or {})
        self._wake()

    def _deliver(self, record: Record, headers: Container[str]) -> None:
        with suppress(ValueError):
            if HEADER in headers:
                if record.data:
                    self._receive(parse(*record))
                return
        self._store.in_background(set_aside(self._store.bucket, record))

    async def ask(self, wanted: int) -> None:
        """See that about this many packs are on order. It does not wait for the server."""
        now = time.monotonic()
        if self.on_order < 0 or now > self._due_by:
            if self.on_order > 0:
                self._exists = False
                self._store.committer.note_missed_work()
            self.on_order = 0
        if self.on_order * 2 >= wanted or not self._store.bucket.link.connected:
            return
        batch, self.on_order, self._due_by = wanted - self.on_order, wanted, now + 2 * _PULL_SECONDS
        if self._exists:
            await self._pull(batch)
        else:
            self._store.in_background(self._create_and_pull(batch))

    async def _pull(self, batch: int) -> None:
        self._due_by = time.monotonic() + 2 * _PULL_SECONDS
        pull = msgspec.json.encode({"batch": batch, "expires": int(_PULL_SECONDS * 1e9)})
        with suppress(NoReply):
            await self._store.bucket.link.publish(
                f"$JS.API.CONSUMER.MSG.NEXT.{self.name}", pull, reply=self._inbox
            )

    async def _create_and_pull(self, batch: int) -> None:
        """A leader that lags in the cluster's metadata confirms no creation, and serves pulls all the same."""
        bucket = self._store.bucket
        config = {
            "durable_name": self._durable,
            "filter_subject": f"{bucket.prefix}{self.prefix}>",
            "ack_policy": "none",
            "mem_storage": True,  # a file would be synced with every commit, for a position that nothing relies on
            "max_waiting": 10_000,
            "inactive_threshold": _UNUSED_SECONDS * 10**9,  # so that a deleted stage leaves no consumer
        }
        request = msgspec.json.encode({"stream_name": bucket.stream, "config": config})
        if not await self._request("CREATE", request):
            await asyncio.sleep(_PULL_SECONDS / 4)  # a pull that finds no consumer leads straight back here
        self._exists = True
        await self._pull(batch)

    async def position(self) -> int:
        """The sequence number up to which it has handed out packs, or if it does not say, at least has."""
        with suppress(Refused):
            if info := await self._request("INFO"):
                return int(info["delivered"]["stream_seq"])
        return self.last_delivered

    async def _request(self, verb: str, body: bytes = b"") -> Any:
        """It gives up before the link would, since a silent consumer does not mean that the server is away."""
        with suppress(NoReply, TimeoutError):
            async with asyncio.timeout(_PULL_SECONDS):
                return await self._store.bucket.link.request_json(
                    f"$JS.API.CONSUMER.{verb}.{self.name}", body
                )
        return None
