"""Acts on the passing of time: delays and leases that end, holders that die, stages that change.

The census shows which cells need it, so nothing is scanned in vain. Any client may do it at any time,
because each step is an ordinary commit: workers do for their queues, and readers for their kinds.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tuplegrid_space import filing, members
from tuplegrid_space.census import LEASE, Census, read_receipt
from tuplegrid_space.change import Change
from tuplegrid_space.errors import Conflict
from tuplegrid_space.holders import WORKER_HOLD, deadline_of_hold, hold_of, is_timed
from tuplegrid_space.keys import NONE, Key, Phase, State, token_name
from tuplegrid_space.pack import Failure, Put, Stored
from tuplegrid_space.store import Store
from tuplegrid_space.trail import Trail

_MANIFEST_PAUSE = 3.0


async def tend(
    store: Store, census: Census, concerns: Callable[[Key], bool] = lambda _: True, *, reading: bool = False
) -> float:
    """Do what is due, and return the time at which something next will be."""
    next_due = math.inf
    for cell in census.cells:
        if cell.state == State.MANIFEST:
            await _finish_manifests(store, cell, at_once=reading)
            next_due = min(next_due, census.at + _MANIFEST_PAUSE)
        elif concerns(cell):
            next_due = min(next_due, await _tend_cell(store, census, cell))
    return next_due


async def _tend_cell(store: Store, census: Census, cell: Key) -> float:
    match cell.state:
        case State.HELD if is_timed(cell.mark):
            if (deadline := deadline_of_hold(cell.mark)) <= census.at:
                await rewrite(store, cell, _orphaned)
            return deadline
        case State.HELD:
            if hold_of(cell.mark) in census.holds:
                return census.holds[hold_of(cell.mark)]
            if await _is_dead(store, cell.mark):
                await rewrite(store, cell, _orphaned)
            return census.at + 1
        case State.SHARED:
            await rewrite(store, cell, _without_dead_readers)
            return census.at + LEASE / 2
        case State.MEMBER | State.UNSEALED | State.WAITING | State.SPENT:
            if await _still(store, lambda: cell.lane not in store.catalog.queues):
                await _dissolve_gather(store, cell.lane)
        case State.READY | State.PARKED | State.LATER:
            if cell.mark != NONE and filing.mark_time(cell.mark) <= census.at:
                await rewrite(store, cell, _timed_out)
                return census.at
            if await _still(store, lambda: is_misfiled(store, cell)):
                await rewrite(store, cell, refiled)
            if cell.mark != NONE:
                return filing.mark_time(cell.mark)
    return math.inf


async def _still(store: Store, by_the_catalog: Callable[[], bool]) -> bool:
    """The census may be newer than the catalog in hand."""
    if not by_the_catalog():
        return False
    await store.refresh()
    return by_the_catalog()


def is_misfiled(store: Store, key: Key) -> bool:
    """Filed under other stages than today's. An ordered queue that still exists is left in its order."""
    queue = store.catalog.queues.get(key.lane)
    return key.routing != store.catalog.layout(token_name(key.kind)).routing and not (
        queue and queue.order_by
    )


Rewriter = Callable[[Store, Stored], Awaitable[list[Put] | None]]


async def rewrite(store: Store, pattern: Key, rewriter: Rewriter) -> None:
    async for packs in store.scan(pattern):
        await asyncio.gather(*(rewrite_one(store, stored, rewriter) for stored in packs))


async def rewrite_one(store: Store, stored: Stored, rewriter: Rewriter) -> bool:
    with suppress(Conflict):  # somebody else got there first
        if (puts := await rewriter(store, stored)) is not None:
            await store.commit(Change([stored], puts))
            return True
    return False


async def cancel_job(store: Store, job: str) -> None:
    async def drop(store: Store, stored: Stored) -> list[Put] | None:
        if stored.key.state != State.MANIFEST:
            return []
        await store.expand(stored)  # it may hold other jobs' entries too
        return None

    for stage in store.catalog.gathers():  # first, so that none fires with some of its members
        await rewrite(store, members.barrier_of(stage, job), drop)
    await rewrite(store, Key(job=job), drop)


async def without_members(store: Store, spent: Stored) -> list[Put]:
    stage, through = members.stage_of(spent), members.through_of(spent)

    async def drop(store: Store, member: Stored) -> list[Put]:
        return [] if member.seq <= through else members.too_late(store, member, stage)

    await rewrite(store, members.pattern_of(stage, spent.key.job), drop)
    return []


async def report_orphans(store: Store, stage: str, job: str) -> None:
    """No gather will ever take a member that has no barrier, so it becomes a dead letter."""

    async def report(store: Store, member: Stored) -> list[Put]:
        return members.too_late(store, member, stage)

    pattern = members.pattern_of(stage, job)
    if await Trail(store, pattern).is_clear():
        return
    await _finish_manifests(store, Key(Phase.WORK, State.MANIFEST), at_once=True)  # one may hold the barrier
    if not await members.has_barrier(store, stage, job):
        await rewrite(store, pattern, report)


async def _dissolve_gather(store: Store, lane: str) -> None:
    """Its stage is gone. The barriers go first, so that none fires with some of its members."""

    async def drop(store: Store, stored: Stored) -> list[Put] | None:
        if not members.is_barrier(stored.key):
            return None
        return await without_members(store, stored) if stored.key.state == State.SPENT else []

    await rewrite(store, Key(Phase.WORK, lane=lane), drop)
    await rewrite(store, Key(Phase.GATHERED, lane=lane), refiled)


async def refiled(store: Store, stored: Stored) -> list[Put]:
    return filing.refile(store.catalog, stored, await store.entries(stored), store.now())


async def _timed_out(store: Store, stored: Stored) -> list[Put] | None:
    now = store.now()
    if not stored.pack.expired(now):
        return [filing.retimed(stored, now)]
    if not stored.pack.anchors:
        return []
    # A replica that is behind can show a lease that has been renewed since. Only a commit proves otherwise.
    await store.commit(Change([stored], [filing.whole(stored)]))
    await cancel_job(store, stored.pack.anchors)
    if anchor := await store.get(stored.key):
        await store.commit(Change([anchor]))
    return None


async def struck(store: Store, stored: Stored) -> list[Put]:
    """A worker died with these in hand. That uses up an attempt only of an entry that ran by itself."""
    pack, now = stored.pack, store.now()
    put = filing.whole(stored, strikes=pack.strikes + 1)
    if pack.on_trial:
        failure = Failure(
            pack.on_trial, "the worker died while it ran this entry alone (out of memory?)", at=now
        )
        put = filing.whole(stored, attempts=pack.attempts + 1, failure=failure)
    return [filing.freed(put, now)]


async def _orphaned(store: Store, stored: Stored) -> list[Put]:
    if stored.key.mark.endswith(WORKER_HOLD):
        return await struck(store, stored)
    return [filing.freed(filing.whole(stored), store.now())]


async def _without_dead_readers(store: Store, stored: Stored) -> list[Put] | None:
    alive = [reader for reader in stored.pack.readers if not await _is_dead(store, reader)]
    return None if alive == stored.pack.readers else [filing.shared(filing.whole(stored), alive, store.now())]


async def _is_dead(store: Store, holder: str) -> bool:
    now = store.now()
    receipt = read_receipt(await store.bucket.last(f"r.{holder.partition('-')[0]}"))
    # After an outage every holder looks late, so each gets a few heartbeats' time to be heard from.
    return hold_of(holder) not in receipt.holds or (
        receipt.alive_until < now and store.bucket.link.steady_for > LEASE / 2
    )


async def _finish_manifests(store: Store, cell: Key, at_once: bool) -> None:
    async for manifests in store.scan(cell):
        for manifest in manifests:
            if at_once or manifest.pack.written < store.now() - _MANIFEST_PAUSE:
                await store.expand(manifest)
