"""Keeps room in the store for the commits that drain it.

A server at its limit refuses every write, removals too, so clients stop short of it. They go by the limit
of their NATS account, which covers all spaces, since a server does not tell clients its own.
"""

from __future__ import annotations

import asyncio
import math
import time
from contextlib import suppress

from tuplegrid_space.bucket import Bucket
from tuplegrid_space.change import Change
from tuplegrid_space.errors import Full, Unavailable
from tuplegrid_space.limits import MIB
from tuplegrid_space.pack import Stored

FOR_NEW_WORK = 0.7
FOR_GROWTH = 0.85
"""Up to this share, a commit that takes entries may write more than it takes."""
_KEY_BYTES = 400  # a pack's key, headers and fields
_FRESH_SECONDS = 1.0
_WRITERS = 32
"""Between two looks, a client uses at most one part in this many of the room that is left."""


class Capacity:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._limit, self._used = math.inf, 0
        self._added = 0
        """By this client, since it looked."""
        self._looked_at = -math.inf
        self._looking: asyncio.Task[None] | None = None

    async def admit(self, change: Change) -> None:
        """Raises Full. It waits for the server only when the change is large for the room that is left."""
        if (growth := _growth(change, self._bucket.now())) > 0:
            await self.reserve(
                growth, FOR_GROWTH if any(stored.size for stored in change.takes) else FOR_NEW_WORK
            )

    async def reserve(self, growth: int, share: float = FOR_NEW_WORK) -> None:
        if not self._looking or (self._added + growth) * _WRITERS > self._limit * share - self._used:
            await asyncio.shield(self._look_soon())
        elif time.monotonic() > self._looked_at + _FRESH_SECONDS:
            self._look_soon()
        if self._used + self._added + growth > self._limit * share:
            raise Full(
                f"the store is full: {growth / MIB:,.1f} MiB more would pass {share:.0%} of its"
                f" {self._limit / MIB:,.0f} MiB, and the rest is kept for draining it. Read results, cancel"
                " jobs or give NATS more storage; nothing was changed"
            )
        self._added += growth

    def _look_soon(self) -> asyncio.Task[None]:
        if not self._looking or self._looking.done():
            self._looking = asyncio.create_task(self._look())
        return self._looking

    async def _look(self) -> None:
        added, bucket = self._added, self._bucket
        with suppress(Unavailable):  # the old figures must do; the commit will wait for the server
            account = await bucket.link.request_json("$JS.API.INFO", b"")
            medium = "memory" if bucket.config["storage"] == "memory" else "storage"
            copies, limit = bucket.config["num_replicas"], account["limits"][f"max_{medium}"]
            self._limit, self._used = limit / copies if limit > 0 else math.inf, account[medium] // copies
            self._added -= added
        self._looked_at = time.monotonic()


def _growth(change: Change, now: float) -> int:
    """About how many bytes it adds. Moving entries, or putting them back, counts as nothing."""
    if not any(new or (pack.due > now and not change.takes) for key, pack, new in change.puts):
        return 0
    written = sum(Stored(key, pack, 0).weight + _KEY_BYTES for key, pack, _ in change.puts)
    return written - sum(stored.weight + _KEY_BYTES for stored in change.takes)
