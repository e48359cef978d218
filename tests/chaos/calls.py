"""Runs calls on a GridExecutor."""

import asyncio
from concurrent.futures import as_completed

from chaos import stages
from chaos.history import Abandoned, Accepted, Finished, Offered, Read, Result
from chaos.workloads import SPACE, WORKLOADS
from tuplegrid import Full, GridExecutor, Space
from tuplegrid_space.compute import master
from tuplegrid_space.keys import new_id
from tuplegrid_space.tasks import wait_for

master.LEASE_SECONDS = 45.0  # so that a run need not wait two minutes for a killed master's calls to go


class Calls:
    def __init__(self, _space, name, folder, record):
        self._size, self._record = WORKLOADS[name].size, record
        self._latest = folder / f"{name}.job"

    async def run(self, stopping):
        if self._latest.exists():
            self._record(Abandoned, job=self._latest.read_text())
        with Space.connect(SPACE) as space, await self._executor(space) as pool:
            while not await wait_for(stopping, 1):
                await asyncio.to_thread(self._one_job, pool)

    async def _executor(self, space):
        while True:
            try:
                return await asyncio.to_thread(GridExecutor, space)
            except Full:
                await asyncio.sleep(0.5)

    def _one_job(self, pool):
        self._latest.write_text(job := new_id())
        self._record(Offered, job=job, size=self._size)
        futures = [pool.submit(stages.call, n) for n in range(self._size)]
        self._record(Accepted, job=job, count=self._size)
        for future in as_completed(futures):
            self._record(Read, job=job, reading=job, results=[Result(*future.result())])
        self._record(Finished, job=job)
        self._latest.unlink()
