"""One replica of one stage."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack
from typing import Any

from tuplegrid_space import tallies
from tuplegrid_space.barriers import Barriers
from tuplegrid_space.census import Census, Report
from tuplegrid_space.change import Change
from tuplegrid_space.consumer import Consumer
from tuplegrid_space.feed import Feed
from tuplegrid_space.gate import Gate
from tuplegrid_space.holders import WORKER_HOLD, holder_id
from tuplegrid_space.keys import Key, Phase, State, token_name
from tuplegrid_space.pack import Stored
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for
from tuplegrid_space.upkeep import tend
from tuplegrid_worker.crew import Crew, Launch, launch_process
from tuplegrid_worker.intake import Intake
from tuplegrid_worker.pace import Pace
from tuplegrid_worker.parcel import Bench
from tuplegrid_worker.plan import Assignment
from tuplegrid_worker.pressure import queues_to_respect
from tuplegrid_worker.protocol import Setup

_BUSY_LOOK_SECONDS, _IDLE_LOOK_SECONDS = 0.1, 1.0
_LOOK_SECONDS_A_CLIENT = 0.02  # each worker reads every client's receipt, so many must look less often
_LOST_TURN_SECONDS = 5.0


class Worker:
    def __init__(
        self, assignment: Assignment, store: Store, replica: str, folder: str, launch: Launch = launch_process
    ) -> None:
        self._assignment = assignment
        self._store = store
        self._replica = replica
        self._queue = assignment.queue.id
        self._wake, self._look = asyncio.Event(), asyncio.Event()
        client, runner_numbers = store.committer.client, itertools.count()
        self._crew = Crew(
            lambda: Setup(assignment, folder, holder_id(client, f"runner{next(runner_numbers)}")),
            assignment.stage.concurrency,
            launch,
            self._wake.set,
        )
        pace = Pace(assignment.stage.batch or 1)
        self._bench = Bench(assignment, store, self._crew, pace, holder_id(client, WORKER_HOLD))
        self._intake = Intake(self._bench, self._spawn)
        self._gate = Gate(store)
        self._downstream: set[str] = set()
        self._feeds: dict[str, Feed] = {}
        self._arrivals: Consumer | None = None
        self._subscriptions = AsyncExitStack()
        self._tasks = asyncio.TaskGroup()
        self._chores: set[asyncio.Task[Any]] = set()
        self._held_back = False
        self._active_at = 0.0

    def drain(self) -> None:
        """Take nothing more, finish and commit what is running, and then let `run` return."""
        self._intake.closed = True
        self._store.committer.announce()
        self._wake.set()

    @property
    def is_idle(self) -> bool:
        return not self._chores

    async def abandon(self) -> None:
        """Stop the handlers too. Their entries go back without losing an attempt."""
        self.drain()
        await self._crew.dismiss()

    async def run(self) -> None:
        """Raises Invalid if the handler cannot be loaded."""
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._crew.dismiss)
            self._crew.replenish()  # the handler is imported while the connection is made
            await self._store.open()
            stack.push_async_callback(self._store.close)
            await self._observe()
            try:
                async with self._tasks:
                    await self._work()
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _work(self) -> None:
        duties = [self._tasks.create_task(duty) for duty in self._duties()]
        while not self._intake.closed:
            self._wake.clear()
            await self._step()
            await wait_for(self._wake, min(self._intake.look_again_in, 1))
        for duty in duties:
            duty.cancel()
        await self._subscriptions.aclose()
        await self._intake.admit(room=0)
        while self._chores:
            await asyncio.wait(self._chores)
        if self._store.bucket.link.connected:
            for feed in self._feeds.values():
                await feed.tidy(occupied=True)

    def _duties(self) -> Iterator[Coroutine[Any, Any, None]]:
        yield from (self._watch(), self._tidy())
        if gather := self._assignment.stage.gather:
            barriers = Barriers(self._store, self._assignment.queue, skip_dead=gather.on_dead == "skip")
            yield from (barriers.open_when_due(), barriers.remove_spent())

    def _spawn(self, chore: Coroutine[Any, Any, Any]) -> None:
        task = self._tasks.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chore_done)

    def _chore_done(self, task: asyncio.Task[Any]) -> None:
        self._chores.discard(task)
        self._wake.set()

    async def _step(self) -> None:
        self._crew.replenish()
        self._announce_crew()
        route = self._store.catalog.pipelines.get(self._assignment.pipeline)
        room = self._gate.room(self._downstream)
        if self._held_back != (not room):
            self._held_back = not room
            self._look.set()
        if route and route.paused:
            room = 0
        await self._intake.admit(room)
        if (wanted := self._intake.wanted(room)) > 0:
            for feed in list(self._feeds.values()):
                await feed.ask(wanted)
        if self._arrivals:
            await self._arrivals.ask(256)

    def _announce_crew(self) -> None:
        committer = self._store.committer
        # A dead runner's hold stays until its parcels have committed what its handlers finished.
        runners = {*self._crew.runners, *(p.progress.runner for p in self._intake.parcels if p.progress)}
        holds = {self._bench.holder, *(runner.hold for runner in runners)}
        if self._crew.slots and (holds != committer.holds or not committer.reporter):
            committer.holds, committer.reporter = holds, self._report
            committer.announce()

    def _report(self) -> Report:
        begun = [p.lines[-1].at for runner in self._crew.runners for p in runner.tasks.values() if p.lines]
        return Report(
            stage=self._assignment.id,
            replica=self._replica,
            slots=self._assignment.stage.concurrency,
            busy=min(self._crew.tasks, self._assignment.stage.concurrency),
            busy_since=self._store.now() - (time.monotonic() - min(begun)) if begun else 0,
            held_back=self._held_back,
            draining=self._intake.closed,
        )

    def _receive(self, stored: Stored, contested: bool) -> None:
        if time.monotonic() - self._active_at > _IDLE_LOOK_SECONDS:
            self._look.set()
        self._active_at = time.monotonic()
        self._intake.receive(stored, contested)

    async def _observe(self) -> Census:
        census = await self._gate.refresh()
        self._downstream = queues_to_respect(self._store.catalog, census, self._assignment.id)
        # Entries that other stages want too are in lanes of their own.
        for lane in {self._queue, *(cell.lane for cell in census.cells if self._queue in cell.queues)}:
            if lane not in self._feeds:
                feed = Feed(self._store, lane, self._receive, self._wake.set)
                await self._subscriptions.enter_async_context(feed.consumer.listening())
                self._feeds[lane] = feed
        if self._assignment.queue.order_by and not self._arrivals:
            arrivals = Consumer(self._store, State.PARKED, self._queue, self._arrive, self._wake.set)
            await self._subscriptions.enter_async_context(arrivals.listening())
            self._arrivals = arrivals
        self._wake.set()
        return census

    def _arrive(self, parked: Stored) -> None:
        self._bench.turns.advance_soon(parked.key.group)

    def _concerns(self, cell: Key) -> bool:
        takers = self._store.catalog.layout(token_name(cell.kind)).queues
        return self._queue in cell.queues or any(queue.id == self._queue for queue in takers)

    async def _watch(self) -> None:
        """Keep the picture of the queues fresh, and do the upkeep of this stage's own."""
        looked_at, held_back = time.monotonic(), 0.0
        while True:
            self._look.clear()
            census = await self._observe()
            due = await tend(self._store, census, self._concerns)
            now = time.monotonic()
            held_back += (now - looked_at) * (self._held_back and census.depth(self._queue) > 0)
            if held_back > 1:
                await self._store.commit(
                    Change(tallies={self._assignment.id: {tallies.HELD_BACK_SECONDS: held_back}})
                )
                held_back = 0
            looked_at = now
            if self._intake.parcels:
                self._active_at = now
            pause = _IDLE_LOOK_SECONDS
            if self._held_back:
                pause = self._gate.recheck_after
            elif now - self._active_at < _IDLE_LOOK_SECONDS:
                pause = min(max(_BUSY_LOOK_SECONDS, _LOOK_SECONDS_A_CLIENT * len(census.receipts)), pause)
            await wait_for(self._look, max(min(pause, due - self._store.now()), 0.002))

    async def _tidy(self) -> None:
        swept_turns_at = -math.inf
        while True:
            await asyncio.sleep(1)
            census = self._gate.census
            occupied = {c.lane for c in census.cells if c.phase == Phase.WORK and c.state == State.READY}
            for lane, feed in list(self._feeds.items()):
                await feed.tidy(
                    lane in occupied, {s.seq for parcel in self._intake.parcels for s in parcel.packs}
                )
            idle = self._crew.tasks < self._crew.slots and self._queue not in occupied
            if (
                idle
                and census.states(self._queue)[State.PARKED]
                and time.monotonic() > swept_turns_at + _LOST_TURN_SECONDS
            ):
                await self._bench.turns.advance_all()
                swept_turns_at = time.monotonic()
