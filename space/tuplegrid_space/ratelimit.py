"""A rate limit shared by all replicas of a stage: one key holds the time at which the next start is allowed."""

from __future__ import annotations

from contextlib import suppress

from tuplegrid_space.keys import name_token
from tuplegrid_space.link import NoReply, Refused
from tuplegrid_space.messages import Write
from tuplegrid_space.store import Store

_SHARE_SECONDS = 0.05
_CATCH_UP_SECONDS = 0.02  # makes up for timers that fire late
_PERMIT_SECONDS = 0.25  # unused permits lapse, so that idle replicas save up no burst


class RateLimit:
    def __init__(self, store: Store, stage: str, per_second: float) -> None:
        self.share = max(1, int(per_second * _SHARE_SECONDS))
        """How many starts a replica reserves at a time."""
        self._store = store
        self._key = f"n.rate.{name_token(stage)}"
        self._per_second = per_second
        self._next_start = 0.0
        self._permits = 0
        self._permits_lapse = 0.0

    @property
    def wait(self) -> float:
        """At least how long it is until more can start."""
        now = self._store.now()
        return 0 if self._permits and now < self._permits_lapse else max(self._next_start - now, 0)

    async def acquire(self, count: int) -> bool:
        if self._store.now() > self._permits_lapse:
            self._permits = 0
        if self._permits < count and self._store.now() >= self._next_start:
            await self._reserve(max(self.share, count - self._permits))
        if self._permits < count:
            return False
        self._permits -= count
        return True

    async def _reserve(self, count: int) -> None:
        record = await self._store.bucket.last(self._key)
        self._next_start, now = float(record.data or 0), self._store.now()
        if now >= self._next_start:
            next_start = max(self._next_start, now - _CATCH_UP_SECONDS) + count / self._per_second
            with suppress(Refused, NoReply):  # another replica got this share
                await self._store.bucket.write([Write(self._key, repr(next_start).encode(), record.seq)])
                self._next_start, self._permits_lapse = next_start, now + _PERMIT_SECONDS
                self._permits += count
