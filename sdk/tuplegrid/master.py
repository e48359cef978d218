"""An executor's dealings with the space: one job, which lasts for as long as its master does."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from tuplegrid_space import filing
from tuplegrid_space.change import Change
from tuplegrid_space.entry import Fields, Schema, fields_of
from tuplegrid_space.errors import Invalid, LeaseExpired
from tuplegrid_space.gate import Gate
from tuplegrid_space.keys import NONE, Key, Phase, new_id
from tuplegrid_space.lease import AsyncLease
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.template import Is, Template
from tuplegrid_worker.pipeline import CALL_KIND

LEASE_SECONDS = 120.0
_LOOK_SECONDS = 0.5


class Master:
    def __init__(self, space: AsyncSpace, attributes: Fields) -> None:
        self.fields = attributes | {"master": new_id()}
        """Of every call, besides the call itself."""
        self._space, self._store = space, space.store
        self._job = space.job(self.fields["master"])
        self._gate = Gate(space.store)

    async def start(self) -> Master:
        store = (await self._space).store
        await store.refresh()
        self._queues = filing.place(store.catalog.layout(CALL_KIND), self.fields)[0]
        if self._queues == NONE:
            raise Invalid(
                f"no stage in the space {self._space.name!r} takes this executor's calls;"
                " run a Pipeline there with a stage such as {name: execute, execute: {}}"
            )
        (put,) = await store.file(filing.draft([self.fields], f"{CALL_KIND}/master", LEASE_SECONDS, 0))
        await store.commit(Change(puts=[put._replace(pack=put.pack.but(anchors=self._job.id))]))
        self._lease, self._renewed_at = AsyncLease(store, put.key), store.now()
        return self

    async def room(self) -> float:
        await self._gate.refresh()
        if not (room := self._gate.room(self._queues.split("-"))):
            await asyncio.sleep(self._gate.recheck_after)
        return room

    async def send(self, calls: list[Any]) -> None:
        await self._store.commit(
            Change(drafts=[filing.Drafts(Schema(CALL_KIND), calls, self._job.id, onward=True)])
        )

    async def receive(self, wait: bool) -> list[Fields]:
        """The outcomes that come within a moment. A call that its stage gave up on has one with `failure`."""
        store = self._store
        if store.now() > self._renewed_at + LEASE_SECONDS / 4:
            await self._lease.renew(LEASE_SECONDS)
            self._renewed_at = store.now()
        try:
            batch = await self._job.next_batch(_LOOK_SECONDS * wait, all_fed=asyncio.Event())
        except TimeoutError:
            batch = []
        batch += await anext(store.scan(Key(Phase.DEAD, job=self._job.id), page=1), [])
        outcomes = [
            fields_of(entry) | ({"failure": stored.pack.failure.error} if stored.pack.failure else {})
            for stored in batch
            for entry in await store.entries(stored)
        ]
        await asyncio.gather(*(store.commit_if_current(Change([stored])) for stored in batch))
        return outcomes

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
        await self._job.cancel()
        with suppress(LeaseExpired):
            await self._lease.cancel()
