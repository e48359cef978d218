"""A worker process, as `tuplegrid run` and the operator start it. It is set up through its environment."""

from __future__ import annotations

import asyncio
import gc
import logging
import math
import os
import signal
import sys
from pathlib import Path

import msgspec
import uvloop

from tuplegrid_space.errors import Invalid, TuplegridError
from tuplegrid_space.lean import import_nats_without_aiohttp
from tuplegrid_space.tasks import first_of
from tuplegrid_space.text import PlainFormatter
from tuplegrid_worker.plan import (
    ASSIGNMENT_VARIABLE,
    CLIENT_VARIABLE,
    FOLDER_VARIABLE,
    GRACE_VARIABLE,
    REPLICA_VARIABLE,
    Assignment,
)

log = logging.getLogger("tuplegrid")

_HAND_BACK_SECONDS = 4.0
_LOST_AFTER_SECONDS = 30.0


class _Throttle(logging.Filter):
    """When every entry fails, the first few say as much as all would; the rest are in the counts."""

    _period, _lines = 0, 0

    def filter(self, record: logging.LogRecord) -> bool:
        period = int(record.created // 10)
        self._period, self._lines = period, self._lines + 1 if period == self._period else 1
        return self._lines <= 10 or record.levelno >= logging.ERROR


async def serve(assignment: Assignment) -> None:
    import_nats_without_aiohttp()
    from tuplegrid_space.store import Store
    from tuplegrid_worker.worker import Worker

    gc.freeze()
    gc.set_threshold(20_000)  # most of what a busy supervisor allocates is freed within milliseconds
    replica = os.environ[REPLICA_VARIABLE]
    store = Store(assignment.space, None, patience=math.inf, client=os.environ.get(CLIENT_VARIABLE))
    worker = Worker(assignment, store, replica, os.environ.get(FOLDER_VARIABLE, str(Path.cwd())))
    signals: asyncio.Queue[None] = asyncio.Queue()
    for stop in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop, signals.put_nowait, None)

    async def patience_ends() -> None:
        """The space may have gone together with this worker's namespace, whose deletion must not hang."""
        await asyncio.sleep(1)
        while not worker.is_idle and store.committer.silent_for < _LOST_AFTER_SECONDS:
            await asyncio.sleep(0.2)

    async def stop_when_told(deadline: asyncio.Timeout) -> None:
        """The first signal drains. A second, or the end of the grace period, hands back what is running."""
        await signals.get()
        worker.drain()
        grace = float(os.environ.get(GRACE_VARIABLE, 1e9))
        await first_of(signals.get(), asyncio.sleep(grace - _HAND_BACK_SECONDS - 1), patience_ends())
        deadline.reschedule(asyncio.get_running_loop().time() + (1 if worker.is_idle else _HAND_BACK_SECONDS))
        await worker.abandon()

    async with asyncio.timeout(None) as deadline:
        stopper = asyncio.create_task(stop_when_told(deadline))
        await worker.run()
        stopper.cancel()


def main() -> int:
    assignment = msgspec.json.decode(os.environ[ASSIGNMENT_VARIABLE], type=Assignment)
    handler = logging.StreamHandler()
    handler.setFormatter(PlainFormatter())
    handler.addFilter(_Throttle())
    log.addHandler(handler)
    try:
        uvloop.run(serve(assignment))
    except TuplegridError as error:
        log.error("%s", error)
        return 2 if isinstance(error, Invalid) else 3
    except TimeoutError:
        log.error("stopped without reaching the space; whatever it held comes back when its lease ends")
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
