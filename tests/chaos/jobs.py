"""Submits jobs to a pipeline and reads their results, also those of the client that was killed before it."""

import asyncio
from contextlib import suppress

from chaos.history import Accepted, Finished, Offered, Read, Result
from chaos.quota import Quota
from chaos.stages import filling
from chaos.workloads import BULK, KEYS, WORKLOADS
from tuplegrid import Conflict, Entry, Full, OutcomeUnknown, Unavailable
from tuplegrid_space.keys import new_id
from tuplegrid_space.tasks import wait_for

_AT_ONCE = 4


class Single(Entry, index=("n",)):
    """Entries that differ in an indexed field share no pack."""

    n: int
    key: int


class Jobs:
    def __init__(self, space, name, folder, record):
        self._space, self._name, self._record = space, name, record
        self._workload = WORKLOADS[name]
        self._quota = Quota(folder) if name == BULK else None
        self._unsettled = folder / name
        """A file for each job that may yet have results."""
        self._unsettled.mkdir(exist_ok=True)

    async def run(self, stopping):
        slots = asyncio.Semaphore(_AT_ONCE)
        async with asyncio.TaskGroup() as tasks:
            self._read_unsettled(tasks)
            while not await wait_for(stopping, 1):
                await slots.acquire()
                job = self._one_job(self._quota.next_size() if self._quota else self._workload.size)
                tasks.create_task(job).add_done_callback(lambda _: slots.release())
        async with asyncio.TaskGroup() as tasks:  # a commit that was in doubt may have landed late
            self._read_unsettled(tasks)

    def _read_unsettled(self, tasks):
        for path in self._unsettled.iterdir():
            tasks.create_task(self._read(path.name))

    def _entry(self, n):
        if self._workload.unpacked:
            return Single(n=n, key=n % KEYS)
        entry = {"n": n, "key": n % KEYS}
        return entry | {"fill": filling(n, self._workload.fill)} if self._workload.fill else entry

    async def _one_job(self, size):
        feeder, certain = await self._space.feeder(self._name), True
        (note := self._unsettled / feeder.job).touch()
        self._record(Offered, job=feeder.job, size=size)
        try:
            await feeder.feed([feeder.inlet.admit(self._entry(n)) for n in range(size)])
        except (Full, Conflict, Unavailable) as error:
            certain = not isinstance(error, OutcomeUnknown)
        self._record(Accepted, job=feeder.job, count=feeder.accepted, certain=certain)
        if self._quota:
            self._quota.add(feeder.accepted)
        await self._read(feeder.job)
        if certain:
            note.unlink()

    async def _read(self, id):
        while True:
            job, reading = self._space.job(id), new_id()
            with suppress(Unavailable):
                await job.seal()
                while await job.fetch(None):
                    entries = iter(lambda job=job: job.read_on(dict), None)
                    results = [
                        Result(e["n"], e["stamp"], e.get("part", 0), e.get("count", 0)) for e in entries
                    ]
                    self._record(Read, job=id, reading=reading, results=results)
                self._record(Finished, job=id)
                return
