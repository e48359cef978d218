"""How much work to have in hand, judged from the last few tasks."""

from __future__ import annotations

import math
from collections import deque

_PART_SECONDS = 0.04
"""The work in one pack that a worker aims for: enough to make a commit cheap, too little to hoard."""
_PREFETCH_SECONDS = 0.04
_OVERHEAD_SECONDS = 0.0001
_MOST_PREFETCHED = 256
MOST_BYTES = 32 * 2**20
"""Of entries in hand, beyond one task for each slot."""


class Pace:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.per_entry: float | None = None
        self.fan_out = 1.0
        self._pack_size = self._pack_weight = 1.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=3)

    def measure(self, seconds: float, entries: int, outputs: int) -> None:
        self._recent.append((seconds / entries, outputs / entries))
        # The median, so that one slow entry does not make a quick stage split its packs.
        self.per_entry = sorted(each for each, _ in self._recent)[len(self._recent) // 2]
        self.fan_out = max(1.0, *(each for _, each in self._recent))

    def saw_pack(self, size: int, weight: int) -> None:
        self._pack_weight = max(weight, (self._pack_weight + weight) / 2)
        self._pack_size = max(size, (self._pack_size + size) / 2)

    @property
    def part(self) -> int:
        """How many entries to give one slot at a time."""
        if self.per_entry is None:
            return self.batch
        return max(1, int(_PART_SECONDS / max(self.per_entry, 1e-7) / self.batch)) * self.batch

    @property
    def most(self) -> int:
        """The largest pack that is not worth splitting."""
        return self.part if self.part == self.batch else 2 * self.part

    @property
    def enough(self) -> int:
        """How many entries make a task worth its overhead. So few that small packs still spread over the slots."""
        return max(1, self.part // self.batch // 8) * self.batch

    def prefetch(self, slots: int) -> int:
        """How many tasks to queue behind the running ones, so that no slot waits for the network."""
        if self.per_entry is None:
            return 0
        seconds = self.per_entry * max(self.batch, min(self._pack_size, self.most)) + _OVERHEAD_SECONDS
        if seconds > 2.5 * _PART_SECONDS:
            return 0
        return min(math.ceil(slots * max(1, _PREFETCH_SECONDS / seconds)), max(slots, _MOST_PREFETCHED))

    def packs_for(self, tasks: int) -> int:
        """How many to ask for at once. A server disconnects a client that falls 64 MiB behind."""
        packs = math.ceil(tasks * max(self.batch / self._pack_size, 1))
        return min(packs, max(1, int(MOST_BYTES / self._pack_weight)))
