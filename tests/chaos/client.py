"""A client process: it runs one workload until SIGTERM, and then finishes what it has begun."""

import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

import uvloop

from chaos.calls import Calls
from chaos.history import Recorder
from chaos.jobs import Jobs
from chaos.transfers import Transfers
from chaos.workloads import EXECUTOR, SPACE, TRANSFERS
from tuplegrid import AsyncSpace


async def main(folder, name, workload):
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    load = {TRANSFERS: Transfers, EXECUTOR: Calls}.get(workload, Jobs)
    async with AsyncSpace.connect(SPACE) as space:
        await load(space, workload, folder, Recorder(folder, name, workload)).run(stopping)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    uvloop.run(main(Path(os.environ["CHAOS_FOLDER"]), *sys.argv[1:]))
