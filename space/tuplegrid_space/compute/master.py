"""The dealings of an executor or a dataset with the space: one job, which lasts for as long as its master does."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from contextlib import suppress
from typing import Any

import msgspec

from tuplegrid_space import filing
from tuplegrid_space.change import Change
from tuplegrid_space.compute import CALL_KIND, PYTHON
from tuplegrid_space.compute.shipping import unship
from tuplegrid_space.entry import Fields, Schema, encode, fields_of
from tuplegrid_space.errors import Invalid, LeaseExpired, TaskFailed, Unavailable
from tuplegrid_space.gate import Gate
from tuplegrid_space.job import AsyncJob
from tuplegrid_space.keys import NONE, Key, Phase, new_id
from tuplegrid_space.lease import AsyncLease
from tuplegrid_space.pack import CHUNK_BYTES, Stored
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.template import Is, Template

LEASE_SECONDS = 120.0
_LOOK_SECONDS = 0.5
_MOST_READ = 200
_RESERVED = {"id", "function", "arguments", "master", "python"}


class NoTaker(Invalid):
    """No stage takes a master's calls."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised on the grid."""


def result_of(outcome: Fields) -> Any:
    """Or else raises what the call raised."""
    try:
        if "failure" in outcome:
            raise TaskFailed(outcome["failure"])
        if "error" in outcome:
            raise unship(outcome["error"])
        return unship(outcome["result"])
    except BaseException as error:
        if "traceback" in outcome:
            error.__cause__ = RemoteTraceback(f"\n{outcome['traceback']}")
        raise


class Master:
    def __init__(self, space: AsyncSpace, submitter: str | None = None, **attributes: Any) -> None:
        if taken := _RESERVED & attributes.keys():
            raise Invalid(f"an attribute of a call cannot be named {taken.pop()!r}")
        submitter = submitter or f"{os.environ.get('USER', os.getuid())}@{socket.gethostname()}"
        self.fields = attributes | {"submitter": submitter[:100], "python": PYTHON, "master": new_id()}
        """Of every call, besides the call itself."""
        self._space, self._store = space, space.store
        self._job = AsyncJob(space.store, self.fields["master"])
        self._gate = Gate(space.store)
        self._read: list[Stored] = []
        """Outcomes that are left in the space until there are enough to be worth a commit."""
        self._look_for_dead_at = 0.0

    async def start(self) -> Master:
        store = (await self._space).store
        await store.refresh()
        self._queues = filing.place(store.catalog.layout(CALL_KIND), self.fields)[0]
        if self._queues == NONE:
            raise NoTaker(
                f"no stage in the space {self._space.name!r} takes these calls;"
                " run a Pipeline there with a stage such as {name: execute, execute: {}}"
            )
        (put,) = await store.file(filing.draft([self.fields], f"{CALL_KIND}/master", LEASE_SECONDS, 0))
        await store.commit(Change(puts=[put._replace(pack=put.pack.but(anchors=self._job.id))]))
        self._lease = AsyncLease(store, put.key)
        self._renewing = asyncio.create_task(self._renew())
        store.endings.add(self.end)
        return self

    async def _renew(self) -> None:
        """Until the lease is lost, or the connection closed."""
        with suppress(LeaseExpired):
            while self._store.is_open:
                await asyncio.sleep(LEASE_SECONDS / 4)
                with suppress(Unavailable):
                    await self._lease.renew(LEASE_SECONDS)

    def call(self, id: int, function: str, arguments: str) -> msgspec.Raw:
        return encode(self.fields | {"id": id, "function": function, "arguments": arguments})

    async def room(self) -> float:
        await self._gate.refresh()
        if not (room := self._gate.room(self._queues.split("-"))):
            await asyncio.sleep(self._gate.recheck_after)
        return room

    async def slots(self) -> int:
        """How many of its calls could run at once, as of a moment ago."""
        census = self._gate.census
        if self._store.now() > census.at + _LOOK_SECONDS:
            census = await self._gate.refresh()
        stages = [
            stage
            for stage, station in self._store.catalog.stations.items()
            if station.queue.id in self._queues
        ]
        return sum(report.slots for stage in stages for report in census.reports(stage))

    async def send(self, calls: list[msgspec.Raw], *, apart: bool = False) -> None:
        """With `apart`, they share no pack, so that a worker which takes one never sits on another."""
        change = Change()
        for run in [[call] for call in calls] if apart else [calls]:
            change.puts += await self._store.file(
                [filing.Drafts(Schema(CALL_KIND), run, self._job.id, onward=True)]
            )
        await self._store.commit(change)

    async def receive(self, wait: bool) -> list[Fields]:
        """The outcomes that come within a moment. A call that its stage gave up on has one with `failure`."""
        store = self._store
        if self._renewing.done():
            raise LeaseExpired("the master was out of touch for too long, so its calls have been removed")
        try:
            batch = await self._job.next_batch(_LOOK_SECONDS * wait, all_fed=asyncio.Event())
        except TimeoutError:
            batch = []
        dead = await self._dead_letter()
        outcomes = [
            fields_of(entry) | ({"failure": stored.pack.failure.error} if stored.pack.failure else {})
            for stored in batch + dead
            for entry in await store.entries(stored)
        ]
        self._read += batch + dead
        if (
            dead
            or not batch
            or len(self._read) > _MOST_READ
            or sum(s.weight for s in self._read) > CHUNK_BYTES
        ):
            read, self._read = self._read, []
            await asyncio.gather(*(store.commit_if_current(Change([stored])) for stored in read))
        return outcomes

    async def _dead_letter(self) -> list[Stored]:
        if time.monotonic() < self._look_for_dead_at:
            return []
        dead: list[Stored] = await anext(self._store.scan(Key(Phase.DEAD, job=self._job.id), page=1), [])
        self._look_for_dead_at = 0 if dead else time.monotonic() + _LOOK_SECONDS
        return dead

    async def withdraw(self, id: int | None) -> list[int]:
        """Take back that call, or all, unless running or done. Returns the ids of those taken."""
        calls = Template.of(CALL_KIND, master=self._job.id, id=Is.ge(0) if id is None else id)
        withdrawn: list[int] = []
        while taken := await self._space.take_many(calls, limit=10_000 if id is None else 1):
            withdrawn += [call["id"] for call in taken]
            if id is not None:
                break
        return withdrawn

    async def end(self) -> None:
        if not self._store.is_open:  # closing it has ended all its masters
            return
        self._renewing.cancel()
        await self._job.cancel()
        with suppress(LeaseExpired):
            await self._lease.cancel()
        self._store.endings.discard(self.end)
