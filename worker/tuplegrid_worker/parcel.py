"""The life of the packs that one slot is given: lock them if need be, run them, commit."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from tuplegrid_space import filing, tallies
from tuplegrid_space.change import Change
from tuplegrid_space.errors import Conflict, Invalid, OutcomeUnknown
from tuplegrid_space.keys import State
from tuplegrid_space.pack import Failure, Put, Stored
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for, when_there_is_room
from tuplegrid_space.turns import Turns
from tuplegrid_worker.crew import Crew, Progress
from tuplegrid_worker.pace import Pace
from tuplegrid_worker.pipeline import to_seconds
from tuplegrid_worker.plan import Assignment
from tuplegrid_worker.protocol import Fate, Line
from tuplegrid_worker.settlement import Settlement, decode_change
from tuplegrid_worker.state import StatesInHand

log = logging.getLogger("tuplegrid")

_OVERRUN_SECONDS = 0.25
"""By then a task has ended, or else its running entry is locked and the others are given up."""
_TRANSFER_SECONDS = 10.0  # for a large entry to reach its runner
_BLOCKED_LOOP_SECONDS = 1.0
_STRAGGLER_FACTOR, _STRAGGLER_SECONDS = 20, 30.0


@dataclass
class Bench:
    """What all of a worker's parcels share."""

    assignment: Assignment
    store: Store
    crew: Crew
    pace: Pace
    holder: str

    def __post_init__(self) -> None:
        timeout = self.assignment.stage.timeout
        self.timeout = to_seconds(timeout) if timeout else math.inf
        self.turns = Turns(self.store, self.assignment.queue.id)

    async def commit(self, change: Change) -> list[Stored] | None:
        """Returns the packs now held. If the change is lost, gives up all that it took and returns None."""
        store = self.store
        try:
            change = msgspec.structs.replace(
                change, puts=change.puts + await store.file(change.drafts), drafts=[]
            )
            self._tally_feeds(change)
            written = await when_there_is_room(lambda: store.commit(change))
        except (Conflict, OutcomeUnknown):
            await store.release(change.takes, change.reads)
            return None
        for stored in change.takes:
            if stored.pack.turn and stored.key.lane == self.assignment.queue.id:
                self.turns.advance_soon(stored.key.group)
        return [stored for stored in written if stored.key.state == State.HELD]

    def _tally_feeds(self, change: Change) -> None:
        for key, pack, new in change.puts:
            for queue in key.queues if new else ():
                tally = change.tallies.setdefault(self.assignment.id, {})
                tally[tallies.FEEDS + queue] = tally.get(tallies.FEEDS + queue, 0) + len(pack.numbers)

    async def give_up(self, stored: Stored, failure: Failure) -> None:
        dead = filing.all_dead(stored, failure)
        change = Change([stored], dead, tallies={self.assignment.id: {tallies.Outcome.DEAD: len(dead)}})
        if await self.commit(change) is not None:
            log.warning("entry %s is a dead letter: %s", stored.pack.entry_id(0), failure.error)


class Parcel:
    def __init__(self, bench: Bench, packs: list[Stored], *, contested: bool = False) -> None:
        self.packs = packs
        self.size = sum(stored.size for stored in packs)
        self.progress: Progress | None = None
        self._bench = bench
        self._contested = contested
        self._settled_calls = 0
        self._states = StatesInHand(bench.store, bench.assignment)

    async def lock(self, **changes: str) -> bool:
        held = [filing.held(filing.whole(stored, **changes), self._bench.holder) for stored in self.packs]
        self.packs = await self._bench.commit(Change(self.packs, held)) or []
        return bool(self.packs)

    async def _start(self) -> Progress | None:
        bench, first = self._bench, self.packs[0]
        contested = self._contested or len(first.key.queues) > 1
        # Unlocked, a large entry would seem abandoned while it loads, and another worker could run a contested one too.
        if first.key.state != State.HELD and (first.pack.blob or contested) and not await self.lock():
            return None
        with suppress(Conflict):
            loaded = [
                (s.kind, s.pack.but(entries=await bench.store.entries(s), failure=None)) for s in self.packs
            ]
            states = await self._states.load([pack for _, pack in loaded], bench.crew.state_by)
            seconds = (
                max(min(_OVERRUN_SECONDS, bench.timeout), 0.05) + bool(first.pack.blob) * _TRANSFER_SECONDS
            )
            if progress := bench.crew.start(loaded, first.key.job, bench.pace.batch, seconds, states):
                return progress
        await bench.store.release(self.packs)
        return None

    async def run(self, started: Callable[[], object] = bool) -> None:
        """`started` is called once the parcel has its place in a runner, or needs none."""
        self.progress = progress = await self._start()
        started()
        if not progress:
            return
        await self._await_end_or_overrun(progress)
        if not progress.ended.is_set():
            timing = asyncio.create_task(self._await_slow_call(progress, self._running_entry(progress)))
            await self._settle(progress)
            await timing
        if self.packs:
            await self._settle(progress)
        elif progress.lines and (detail := progress.lines[-1].detail) and detail.change:
            lost = decode_change(detail.change)  # its entry was cancelled or taken while it ran
            await self._bench.store.release(lost.takes, lost.reads)

    async def _await_end_or_overrun(self, progress: Progress) -> None:
        """A large entry has longer to begin, but once it has, its timeout must be watched."""
        while not await wait_for(
            progress.ended, min(progress.until - time.monotonic() + 0.001, _OVERRUN_SECONDS)
        ):
            overdue = time.monotonic() > progress.until  # judged before reading, so that no call is missed
            progress.runner.read_journal()
            if overdue or (progress.lines and self.packs[0].pack.blob):
                return

    async def _settle(self, progress: Progress) -> None:
        """Commit the finished calls. If one is still running, keep its entries and give up those behind it."""
        bench, now = self._bench, self._bench.store.now()
        lines = progress.lines[self._settled_calls :]
        running = bool(lines) and not progress.ended.is_set()
        if (
            running
            and len(lines) == 1
            and self.size <= progress.step
            and self.packs[0].key.state == State.HELD
        ):
            bench.store.committer.announce()
            return
        settlement = Settlement(bench.assignment, self.packs, progress.step, now, self._states)
        settlement.record(lines, clock_offset=now - time.monotonic())
        self._measure(lines, settlement, running)
        if running:
            settlement.hold_running(bench.holder)
        settlement.release_rest(running=running, spread=running)
        self._settled_calls += max(len(lines) - 1, 0)
        try:
            held = await bench.commit(settlement.change)
        except Invalid as error:
            held = None
            await self._refuse(settlement.change, error)
        self.packs = held or []
        self.size = sum(stored.size for stored in self.packs)
        for failure in settlement.failures if held is not None else ():
            log.warning("%s", failure)

    def _measure(self, lines: list[Line], settlement: Settlement, running: bool) -> None:
        if entries := min(settlement.handled + running * self._bench.pace.batch, self.size):
            end = time.monotonic() if running else lines[-1].at
            self._bench.pace.measure(end - lines[0].at, entries, settlement.outputs)

    async def _refuse(self, change: Change, error: Invalid) -> None:
        """The outcome is past a limit of one commit. Entries that were together get a chance alone."""
        bench = self._bench
        failure = Failure(
            bench.assignment.id, f"the handler's result cannot be written: {error}", at=bench.store.now()
        )
        await bench.store.release(change.takes[len(self.packs) :], change.reads)
        if self.size == 1:
            await bench.give_up(self.packs[0], failure)
            return
        singles = [put for stored in self.packs for put in filing.split(stored, range(stored.size), 1)]
        marked = [Put(put.key, put.pack.but(failure=failure)) for put in singles]
        await bench.commit(Change(self.packs, [filing.freed(put, failure.at) for put in marked]))

    async def _await_slow_call(self, progress: Progress, name: str) -> None:
        if not progress.lines or progress.ended.is_set():
            return
        bench, began = self._bench, progress.lines[-1].at
        usual = bench.pace.per_entry or _STRAGGLER_SECONDS
        report_after = max(_STRAGGLER_FACTOR * usual * progress.step, _STRAGGLER_SECONDS)
        if report_after < bench.timeout and not await wait_for(
            progress.ended, began + report_after - time.monotonic()
        ):
            log.warning("entry %s has run for %.0f s, far longer than others do", name, report_after)
        # An async handler is cancelled by its runner, unless it blocks the event loop.
        is_async = bool(progress.runner.hello and progress.runner.hello.is_async)
        deadline = began + bench.timeout + is_async * _BLOCKED_LOOP_SECONDS
        if not await wait_for(progress.ended, deadline - time.monotonic()):
            progress.runner.read_journal()
            if not progress.ended.is_set():
                reason = f"TimeoutError: the handler was stopped at its timeout of {bench.timeout:g} s"
                progress.runner.kill(Fate.FAILED, reason)
                await progress.ended.wait()

    def _running_entry(self, progress: Progress) -> str:
        position = max(len(progress.lines) - 1, 0) * progress.step
        return [s.pack.entry_id(i) for s in self.packs for i in range(s.size)][position]
