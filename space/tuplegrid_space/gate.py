"""Back-pressure: a writer pauses when a queue reaches its high watermark, and resumes at the low one."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable

from tuplegrid_space.census import Census
from tuplegrid_space.store import Store


class Gate:
    def __init__(self, store: Store) -> None:
        self.census = Census(0, {})
        self._store = store
        self._sent_before: Counter[str] = Counter()
        self._paused: set[str] = set()
        self._paused_at = 0.0
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> Census:
        """Those who call at once share one census."""
        outdated = self.census
        async with self._refreshing:
            if self.census is outdated:
                sent = self._store.sent.copy()
                self.census, self._sent_before = await self._store.census(), sent
        return self.census

    def room(self, queues: Iterable[str]) -> float:
        """How many more entries all these queues can take, counting what was sent since the census."""
        room = math.inf
        for queue in queues:
            if not (watermarks := self._store.catalog.watermarks(queue)):
                continue
            high, low = watermarks
            depth = self.census.depth(queue) + self._store.sent[queue] - self._sent_before[queue]
            if depth >= high and queue not in self._paused:
                self._paused.add(queue)
                self._paused_at = time.monotonic()
            elif depth <= low:
                self._paused.discard(queue)
            room = min(room, 0 if queue in self._paused else high - depth)
        return room

    @property
    def recheck_after(self) -> float:
        """Soon while a queue may be draining quickly, and seldom once it has proved slow."""
        return min(0.002 + (time.monotonic() - self._paused_at) / 4, 0.2)
