"""A job: one submission, and everything that stages have made of it.

Its id is in the key of each of its entries, so a job has no record of its own to create or clean up.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec

from tuplegrid_space import filing, members, upkeep
from tuplegrid_space.change import Change
from tuplegrid_space.dead import DeadLetter, DeadLetters
from tuplegrid_space.durations import Duration, deadline_of
from tuplegrid_space.entry import class_for, decode
from tuplegrid_space.errors import Invalid, JobFailed
from tuplegrid_space.keys import Key, Phase, State, check_job_id
from tuplegrid_space.pack import Put, Stored
from tuplegrid_space.search import Seen
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for
from tuplegrid_space.trail import Trail

_PAGE = 500
_LOOKS_A_SECOND = 200


class AsyncJob:
    def __init__(self, store: Store, id: str, is_pending: Callable[[], bool] = bool) -> None:
        self.id = check_job_id(id)
        self._store = store
        self._is_pending = is_pending
        self._work = Trail(store, Key(Phase.WORK, job=id))
        self._result_cursor = 0
        self._batch: list[Stored] = []
        self._unread: deque[tuple[str, msgspec.Raw]] = deque()

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    async def _open(self) -> None:
        if self._is_pending():  # it would seem to be done
            raise Invalid("this job begins when its transaction commits; use it after that")
        await self._store.open()

    async def done(self) -> bool:
        """Whether no stage has any of this job's entries left to process."""
        await self._open()
        if not await self._work.is_clear():
            return False
        for stage in self._store.catalog.gathers():
            await upkeep.report_orphans(self._store, stage, self.id)
        return True

    async def seal(self) -> None:
        """Let gather stages fire with what has been fed. `submit` does this, unless it fails or is killed."""

        async def sealed(_: Store, barrier: Stored) -> list[Put]:
            return [members.moved(barrier, State.WAITING)]

        await self._open()
        await upkeep.rewrite(self._store, Key(Phase.WORK, State.UNSEALED, job=self.id), sealed)

    async def wait(self, timeout: Duration | None = None) -> bool:
        """Wait until the job is done, and say whether it is."""
        return await self._until(self.done, deadline_of(timeout), Key(Phase.WORK, job=self.id))

    async def _until(self, condition: Callable[[], Awaitable[bool]], deadline: float, watched: Key) -> bool:
        await self._open()
        started = time.monotonic()
        while True:
            async with self._store.bucket.changes([str(watched)]) as changed:
                if await condition():
                    return True
                if time.monotonic() >= deadline:
                    return False
                # A job can also end without a sign under the watched keys.
                look_again = min(0.02 + (time.monotonic() - started) / 10, 1)
                await self._pause(changed, look_again, deadline)
            # A busy job changes thousands of times a second; only a young one is worth following closely.
            if (age := time.monotonic() - started) > 0.05:
                await asyncio.sleep(min(age / 20, 0.05))

    async def _pause(self, changed: asyncio.Event, seconds: float, deadline: float) -> None:
        """Longer when the client waits for many jobs, which would otherwise keep the server from doing them."""
        self._store.awaited_jobs += 1
        try:
            seconds = max(seconds, self._store.awaited_jobs / _LOOKS_A_SECOND)
            await wait_for(changed, min(seconds, deadline - time.monotonic()))
        finally:
            self._store.awaited_jobs -= 1

    async def next_batch(
        self, timeout: Duration | None = None, all_fed: asyncio.Event | None = None
    ) -> list[Stored]:
        """The next results, which stay in the space. Empty when the job has no more.

        A job that is still being fed is not over before `all_fed` is set.
        """
        batch: list[Stored] = []
        results = Key(Phase.REST, State.READY, job=self.id)

        async def found() -> bool:
            while not batch:
                at_rest = self._store.scan(results, self._result_cursor, _PAGE)
                if not (packs := await anext(at_rest, None)):
                    return False
                if large := next((stored for stored in packs if stored.pack.blob), None):
                    packs = packs[: packs.index(large) + 1]  # one at a time, to bound memory
                batch.extend(await self._true_results(packs))
                self._result_cursor = (batch or packs)[-1].seq
            return True

        async def found_or_finished() -> bool:
            if await found():
                return True
            if (all_fed and not all_fed.is_set()) or not await self.done():
                return False
            await found()  # a result may have come just before the job was seen to be done
            return True

        if not await self._until(found_or_finished, deadline_of(timeout), results):
            raise TimeoutError(f"job {self.id} gave no further result within {timeout} s")
        return batch

    async def _true_results(self, packs: list[Stored]) -> list[Stored]:
        """Not those that a worker with an old catalog took for results, though a stage now wants them."""
        if any(upkeep.is_misfiled(self._store, stored.key) for stored in packs):
            await self._store.refresh()
        results = []
        for stored in await self._unread_among(packs):
            if upkeep.is_misfiled(self._store, stored.key):
                await upkeep.rewrite_one(self._store, stored, upkeep.refiled)
            else:
                results.append(stored)
        return results

    async def _unread_among(self, packs: list[Stored]) -> list[Stored]:
        await self._settled()  # a reader that has just stopped may be another object
        return await self._store.current(packs)

    async def _settled(self) -> None:
        if removal := self._store.removing_results.get(self.id):
            await asyncio.shield(removal)

    async def fetch(self, timeout: Duration | None) -> bool:
        """Remove the results that have been read, and load more. False when there are none."""
        self.settle_soon()
        await self._settled()
        batch = await self.next_batch(timeout)
        try:
            self._unread = deque([(s.kind, entry) for s in batch for entry in await self._store.entries(s)])
        except BaseException:
            self._result_cursor = 0
            raise
        self._batch = batch
        if not self._batch and (first := await anext(self.dead_letters(), None)):
            raise JobFailed(self.id, await DeadLetters(self._store).count(job=self.id), first)
        return bool(self._batch)

    def read_on(self, cls: type[Any]) -> Any:
        """The next loaded result, or None."""
        if not self._unread:
            return None
        kind, entry = self._unread[0]
        result = decode(entry, class_for(kind, cls))
        self._unread.popleft()
        return result

    def settle_soon(self) -> None:
        """Remove just the results that have been read. The rest stay for the next reader."""
        read = sum(stored.size for stored in self._batch) - len(self._unread)
        changes = []
        for stored in self._batch:
            if read < stored.size:
                self._result_cursor = min(self._result_cursor, stored.seq - 1)
            if read > 0:
                changes.append(Change([stored], filing.without(stored, range(min(read, stored.size)))))
            read -= stored.size
        self._batch, self._unread = [], deque()
        if changes:
            self._store.removing_results[self.id] = self._store.in_background(self._settle(changes))

    async def _settle(self, changes: list[Change]) -> None:
        """Each by itself, since another client may have taken some meanwhile."""
        await asyncio.gather(*map(self._store.commit_if_current, changes))

    async def results(
        self, cls: type[Any] = object, *, timeout: Duration | None = None
    ) -> AsyncIterator[Any]:
        """Each result as it comes, in no set order. A result leaves the space after it has been yielded.

        Ends with JobFailed if the job left dead letters. `timeout` bounds each wait for the next result.
        """
        while await self.fetch(timeout):
            batch = self._batch
            try:
                while (result := self.read_on(cls)) is not None:
                    yield result
            finally:
                if batch is self._batch:
                    self.settle_soon()

    async def peek(self, cls: type[Any] = object) -> list[Any]:
        """The results so far, which stay in the space until `results` or `cancel` removes them."""
        await self._open()
        store, seen = self._store, Seen()
        results: list[Any] = []
        async for packs in store.scan(Key(Phase.REST, State.READY, job=self.id)):
            for stored in await self._unread_among(packs):
                entries, wanted = await store.entries(stored), class_for(stored.kind, cls)
                results += [decode(entries[i], wanted) for i in seen.add(stored, range(stored.size))]
        return results

    def dead_letters(self) -> AsyncIterator[DeadLetter]:
        return DeadLetters(self._store).list(job=self.id)

    async def cancel(self) -> None:
        """Remove all that is left of the job. Handlers that are running finish, and commit nothing."""
        await self._open()
        await upkeep.cancel_job(self._store, self.id)
