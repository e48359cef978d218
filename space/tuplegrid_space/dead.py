"""Entries that a stage has given up on. They stay until somebody retries or drops them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any

import msgspec

from tuplegrid_space import members, upkeep
from tuplegrid_space.change import Change
from tuplegrid_space.entry import fields_of
from tuplegrid_space.errors import Invalid
from tuplegrid_space.keys import NONE, Key, Phase, State, check_job_id
from tuplegrid_space.pack import Failure, Put, Stored
from tuplegrid_space.store import Store


class DeadLetter(msgspec.Struct):
    id: str
    stage: str
    """As `<pipeline>/<stage>`."""
    job: str | None
    kind: str
    entry: dict[str, Any] | None
    """None if it is over 512 KiB."""
    attempts: int
    error: str
    traceback: str
    at: float


def names_stage(name: str, stage_id: str) -> bool:
    """With or without its pipeline."""
    return name in (stage_id, stage_id.partition("/")[2])


def _failure(stored: Stored) -> Failure:
    return stored.pack.failure or Failure("", "")


class DeadLetters:
    """Each method covers all dead letters, or those of one stage, of one job, or with the given ids."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def _pages(
        self, stage: str | None, job: str | None, ids: Collection[str] | None
    ) -> AsyncIterator[list[Stored]]:
        if isinstance(ids, str):
            raise Invalid("`ids` is a list of ids, not one")
        pattern = Key(Phase.DEAD, State.DEAD, job="*" if job is None else check_job_id(job))
        await self._store.open()
        # Those that die again while they are being retried must not be retried once more.
        newest = (await self._store.bucket.info())["state"]["last_seq"]
        async for packs in self._store.scan(pattern):
            yield await self._store.current(
                stored
                for stored in packs
                if stored.seq <= newest
                and (stage is None or names_stage(stage, _failure(stored).stage))
                and (ids is None or stored.pack.entry_id(0) in ids)
            )
            if packs[-1].seq >= newest:
                return

    async def list(
        self, *, stage: str | None = None, job: str | None = None, ids: Collection[str] | None = None
    ) -> AsyncIterator[DeadLetter]:
        async for packs in self._pages(stage, job, ids):
            for stored in packs:
                pack, failure = stored.pack, _failure(stored)
                yield DeadLetter(
                    id=pack.entry_id(0),
                    stage=failure.stage,
                    job=None if stored.key.job == NONE else stored.key.job,
                    kind=stored.kind,
                    entry=None if pack.blob else fields_of(pack.entries[0]),
                    attempts=pack.attempts,
                    error=failure.error,
                    traceback=failure.traceback,
                    at=failure.at,
                )

    async def count(self, *, stage: str | None = None, job: str | None = None) -> int:
        return sum([len(packs) async for packs in self._pages(stage, job, None)])

    async def retry(
        self, *, stage: str | None = None, job: str | None = None, ids: Collection[str] | None = None
    ) -> int:
        """Put them back in their queues with all their attempts, and return how many there were.

        One whose lease has ended goes back without a lease, so that it does run.
        """
        store, too_late = self._store, 0

        async def refiled(store: Store, stored: Stored) -> list[Put] | None:
            nonlocal too_late
            puts = await upkeep.refiled(store, stored)
            for key in (put.key for put in puts if put.key.state == State.MEMBER):
                if not await members.has_barrier(store, store.catalog.queues[key.lane].gathers, key.job):
                    too_late += 1
                    return None
            return puts

        async def put_back(stored: Stored) -> bool:
            pack = stored.pack.but(attempts=0, failure=None, written=store.now())
            renewed = stored._replace(pack=pack.but(expires=0) if pack.expired(store.now()) else pack)
            return await upkeep.rewrite_one(store, renewed, refiled)

        count = await _count(self._pages(stage, job, ids), put_back)
        if too_late:
            raise Invalid(
                f"{too_late:,} dead letter(s) stay, because their gather stage will not fire again for their job;"
                f" drop them, and submit their input anew. {count:,} other(s) were put back"
            )
        return count

    async def drop(
        self, *, stage: str | None = None, job: str | None = None, ids: Collection[str] | None = None
    ) -> int:
        return await _count(self._pages(stage, job, ids), self._drop)

    async def _drop(self, stored: Stored) -> bool:
        store = self._store
        if not members.is_barrier(stored.key):
            return await store.commit_if_current(Change([stored]))
        spent = members.moved(stored, State.SPENT, through=store.bucket.seen)
        dropped = await store.commit_if_current(Change([stored], [spent]))
        await upkeep.rewrite(store, spent.key, upkeep.without_members)
        return dropped


async def _count(pages: AsyncIterator[list[Stored]], act: Callable[[Stored], Awaitable[bool]]) -> int:
    return sum([sum(await asyncio.gather(*map(act, packs))) async for packs in pages])
