"""Opens a gather stage's barriers, each when its job has nothing left upstream."""

from __future__ import annotations

import asyncio
import time

from tuplegrid_space import filing, members, upkeep
from tuplegrid_space.catalog import Queue
from tuplegrid_space.change import Change
from tuplegrid_space.keys import Key, Phase, State, token_name
from tuplegrid_space.pack import Failure, Stored
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for
from tuplegrid_space.trail import Trail

_SOONEST_SECONDS, _LATEST_SECONDS, _IDLE_SECONDS = 0.005, 0.25, 2.0
_LONGEST_LOOK_SECONDS = 1.0  # one that took longer was waiting out an outage
_AT_ONCE = 64


class Barriers:
    def __init__(self, store: Store, queue: Queue, *, skip_dead: bool) -> None:
        self._store = store
        self._stage = queue.gathers
        self._skip_dead = skip_dead
        self._waiting = Key(Phase.WORK, State.WAITING, queue.id)
        self._spent = Key(Phase.WORK, State.SPENT, queue.id)
        self._upstream_work: dict[str, Trail] = {}

    async def open_when_due(self) -> None:
        async with self._store.bucket.changes([str(self._waiting)]) as changed:
            news_at = time.monotonic()
            while True:
                started = time.monotonic()
                news_at = started if changed.is_set() else news_at
                changed.clear()
                if await self._look():
                    # A young job may be a short one, and a thousand jobs must not keep the server busy.
                    pause = min(_SOONEST_SECONDS + (started - news_at) / 10, _LATEST_SECONDS)
                    took = min(time.monotonic() - started, _LONGEST_LOOK_SECONDS)
                    await asyncio.sleep(max(pause, took))
                else:
                    await wait_for(changed, _IDLE_SECONDS)

    async def remove_spent(self) -> None:
        async with self._store.bucket.changes([str(self._spent)]) as changed:
            while True:
                changed.clear()
                await upkeep.rewrite(self._store, self._spent, upkeep.without_members)
                await wait_for(changed, _IDLE_SECONDS)

    async def _look(self) -> bool:
        waiting = [stored async for packs in self._store.scan(self._waiting) for stored in packs]
        self._upstream_work = {
            job: self._upstream_work.get(job)
            or Trail(self._store, Key(Phase.WORK, job=job), self._is_upstream)
            for job in {barrier.key.job for barrier in waiting}
        }
        for start in range(0, len(waiting), _AT_ONCE):
            await asyncio.gather(*map(self._open_if_due, waiting[start : start + _AT_ONCE]))
        return bool(waiting)

    def _is_upstream(self, key: Key) -> bool:
        stations = self._store.catalog.stations
        ignored = stations[self._stage].ignores if self._stage in stations else ()
        if key.phase == Phase.DEAD:
            return token_name(key.mark) not in ignored
        # A queue that an ignored stage shares with one upstream counts.
        takers = [stage for stage, station in stations.items() if station.queue.id in key.queues]
        return not takers or any(stage not in ignored for stage in takers)

    async def _open_if_due(self, barrier: Stored) -> None:
        store, work = self._store, self._upstream_work[barrier.key.job]
        if not await work.is_clear():
            return
        dead = Trail(store, Key(Phase.DEAD, job=barrier.key.job), self._is_upstream)
        complete = self._skip_dead or await dead.is_clear()
        if not await work.is_clear():  # a dead letter has just been retried
            return
        await store.bucket.info()
        put = members.moved(barrier, State.READY, through=store.bucket.seen)
        if not complete:
            reason = "entries of its job are dead letters upstream; retry or drop those, and retry this one"
            put = filing.dead(
                put, Failure(self._stage, f"it did not gather, because {reason}", at=store.now())
            )
        await store.commit_if_current(Change([barrier], [put]))
