"""Decides which of the packs that have arrived to start, to split, and to give back."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine
from itertools import islice
from typing import Any, NamedTuple

from tuplegrid_space import filing
from tuplegrid_space.change import Change
from tuplegrid_space.filing import split
from tuplegrid_space.pack import Stored
from tuplegrid_space.ratelimit import RateLimit
from tuplegrid_worker.pace import MOST_BYTES
from tuplegrid_worker.parcel import Bench, Parcel
from tuplegrid_worker.pipeline import to_per_second
from tuplegrid_worker.settlement import STRIKES_FOR_TRIAL

_KEEP_SECONDS = 0.2
"""How long a pack may wait here for a slot before it goes back for others."""
_BATCH_LINGER_SECONDS = 0.003
_MOST_UNCOMMITTED = 1024
_MOST_PACKS = 256
"""In one claim or one batch, which must fit one commit."""


class _Arrival(NamedTuple):
    at: float
    stored: Stored
    contested: bool
    """Other replicas may have been given it too."""


def _is_ordinary(stored: Stored) -> bool:
    """Any other goes alone: an entry that has failed, for one, must not fail a batch again."""
    pack = stored.pack
    return not (pack.failure or pack.blob or pack.strikes or pack.expires)


class Intake:
    def __init__(self, bench: Bench, spawn: Callable[[Coroutine[Any, Any, Any]], object]) -> None:
        self.parcels: set[Parcel] = set()
        """From their admission until their last commit."""
        self.closed = False
        self._bench = bench
        self._spawn = spawn
        self._arrived: deque[_Arrival] = deque()
        self._starting = 0
        self._uncommitted_packs = self._uncommitted_entries = self._uncommitted_bytes = 0
        self._on_trial = False
        self._alone = asyncio.Event()
        rate = bench.assignment.stage.rate_limit
        self._rate = RateLimit(bench.store, bench.assignment.id, to_per_second(rate)) if rate else None

    def receive(self, stored: Stored, contested: bool) -> None:
        self._bench.pace.saw_pack(stored.size, stored.weight)
        self._arrived.append(_Arrival(time.monotonic(), stored, contested))

    def _vacancies(self, *, prefetch: bool = True) -> int:
        crew = self._bench.crew
        if self.closed or self._on_trial or self._uncommitted_packs >= _MOST_UNCOMMITTED + crew.slots:
            return 0
        if self._uncommitted_bytes > MOST_BYTES:
            return crew.slots - len(self.parcels)
        ahead = self._bench.pace.prefetch(crew.slots) if prefetch and not self._rate else 0
        return crew.slots + ahead - crew.tasks - self._starting

    def wanted(self, room: float) -> int:
        """How many more packs to ask for."""
        if not room or (self._rate and self._rate.wait > _KEEP_SECONDS / 2):
            return 0
        return min(self._bench.pace.packs_for(self._vacancies()), 4 * _MOST_PACKS) - len(self._arrived)

    @property
    def look_again_in(self) -> float:
        waits = [self._rate.wait - _KEEP_SECONDS / 2, self._rate.wait] if self._rate else []
        if self._arrived:
            waits += [
                self._arrived[0].at + wait - time.monotonic()
                for wait in (_BATCH_LINGER_SECONDS, _KEEP_SECONDS)
            ]
            waits += [_KEEP_SECONDS / 10]
        return min((wait for wait in waits if wait > 0), default=math.inf)

    async def admit(self, room: float) -> None:
        """`room` is how many outputs the queues downstream can take."""
        while self._arrived and room and self._vacancies() > 0 and await self._admit_next(room):
            pass
        stale = []
        while self._arrived and (self.closed or self._arrived[0].at + _KEEP_SECONDS < time.monotonic()):
            stale.append(self._arrived.popleft().stored)
        if stale:
            self._spawn(self._bench.store.release(stale))
        if self.closed or not (self.parcels or self._starting):
            self._alone.set()

    async def _admit_next(self, room: float) -> bool:
        bench, (arrival, stored, _) = self._bench, self._arrived[0]
        pack, pace = stored.pack, bench.pace
        if pack.expired(bench.store.now()):
            self._spawn(bench.commit(Change([self._arrived.popleft().stored])))
            return True
        if pack.failure and pack.attempts >= bench.assignment.stage.retry.attempts:
            self._spawn(bench.give_up(self._arrived.popleft().stored, pack.failure))
            return True

        allowed = room / pace.fan_out - self._uncommitted_entries
        if allowed < stored.size and len(self.parcels) + self._starting >= bench.crew.slots:
            return False  # near the high watermark, a slot takes no more until its last commit is in
        most = int(max(min(pace.most, allowed, self._rate.share if self._rate else math.inf), pace.batch))
        on_trial = pack.strikes >= STRIKES_FOR_TRIAL
        if on_trial or stored.size > most:
            part = 1 if on_trial else min(pace.part, most)
            parts = 1 if on_trial or self._rate else self._parts_to_claim(stored, part, allowed)
            if not await self._may_start(part * parts):
                return False
            self._on_trial = on_trial
            self._starting += parts
            self._uncommitted_entries += part * parts
            self._spawn(self._claim(self._arrived.popleft().stored, part, parts))
            return True

        packs = self._fill(most)
        size = sum(each.size for each in packs)
        if (
            size < pace.batch
            and len(packs) == len(self._arrived)
            and time.monotonic() < arrival + _BATCH_LINGER_SECONDS
        ):
            return False
        if not await self._may_start(size):
            return False
        taken = [self._arrived.popleft() for _ in packs]
        self._start(Parcel(bench, packs, contested=any(each.contested for each in taken)))
        return True

    def _parts_to_claim(self, stored: Stored, part: int, allowed: float) -> int:
        within_room = max(allowed / part, self._bench.crew.slots - len(self.parcels) - self._starting)
        free = self._vacancies(prefetch=False)
        return max(1, int(min(free, math.ceil(stored.size / part), within_room, _MOST_PACKS)))

    async def _may_start(self, entries: int) -> bool:
        return not self._rate or await self._rate.acquire(entries)

    def _fill(self, most: int) -> list[Stored]:
        """Small packs share a task. Outputs inherit their input's job, so they must be of one job."""
        packs = [self._arrived[0].stored]
        size = packs[0].size
        for _, following, _ in islice(self._arrived, 1, _MOST_PACKS if _is_ordinary(packs[0]) else 0):
            alike = following.key.job == packs[0].key.job and following.key.lane == packs[0].key.lane
            if (
                size >= self._bench.pace.enough
                or size + following.size > most
                or not (alike and _is_ordinary(following))
            ):
                break
            packs.append(following)
            size += following.size
        return packs

    async def _claim(self, stored: Stored, part: int, parts: int) -> None:
        """Lock a part for each free slot, and put the rest of the pack back, cut to size if that is known."""
        bench, mine = self._bench, min(part * parts, stored.size)
        on_trial = stored.pack.strikes >= STRIKES_FOR_TRIAL
        rest_size = 1 if on_trial else stored.size if bench.pace.per_entry is None else bench.pace.part
        puts = [filing.held(put, bench.holder) for put in split(stored, range(mine), part)]
        puts += split(stored, range(mine, stored.size), rest_size)
        held = await bench.commit(Change([stored], puts)) or []
        self._starting -= parts
        self._uncommitted_entries -= part * parts
        if on_trial:
            await self._try_alone(held)
        else:
            for each in held:
                self._start(Parcel(bench, [each]))

    async def _try_alone(self, held: list[Stored]) -> None:
        self._alone.clear()
        if held and (self.parcels or self._starting) and not self.closed:
            await self._alone.wait()
        parcel = Parcel(self._bench, held)
        if self.closed:
            await self._bench.store.release(held)
        elif held and await parcel.lock(on_trial=self._bench.assignment.id):
            self.parcels.add(parcel)
            await parcel.run()
            self.parcels.remove(parcel)
        self._on_trial = False

    def _start(self, parcel: Parcel) -> None:
        packs, entries, weight = len(parcel.packs), parcel.size, sum(stored.weight for stored in parcel.packs)

        def count(sign: int) -> None:
            self._uncommitted_packs += sign * packs
            self._uncommitted_entries += sign * entries
            self._uncommitted_bytes += sign * weight

        def started() -> None:
            self._starting -= 1

        async def run() -> None:
            await parcel.run(started)
            self.parcels.remove(parcel)
            count(-1)

        count(+1)
        self._starting += 1
        self.parcels.add(parcel)
        self._spawn(run())
