"""Removes what crashed clients leave behind. Nothing here is urgent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator

from tuplegrid_space import blobs
from tuplegrid_space.census import FOLDED
from tuplegrid_space.keys import State
from tuplegrid_space.messages import Record, Write
from tuplegrid_space.store import Store
from tuplegrid_space.upkeep import report_orphans

WRITE_IDS_KEPT = 24 * 3600.0
"""How long an idempotent write's id is remembered."""


class Sweeper:
    """Reads each message once, and only when it has outlived a whole round, which few do.

    So nothing that it has read may be forgotten when a request is lost, or an outage ends a sweep.
    """

    def __init__(self, store: Store, grace: float = 600.0) -> None:
        self._store = store
        self._grace = grace
        self._cursors: dict[str, int] = defaultdict(int)
        self._horizon = store.bucket.seen
        self._pending_blobs: dict[Record, float] = {}
        self._gathers: set[tuple[str, str]] = set()
        """The lanes and jobs of members that may have no barrier."""

    async def sweep(self) -> None:
        store = self._store
        for pattern in ("e.>", "b.*.ref", "r.*", "n.>"):
            async for record in self._unseen(pattern):
                if not record.data:
                    await store.erase(record.key, record.seq, wait=True)
                elif pattern == "e.>":
                    if (stored := await store.unpack(record)) and stored.key.state == State.MEMBER:
                        self._gathers.add((stored.key.lane, stored.key.job))
                elif record.data == blobs.PENDING:
                    self._pending_blobs[record] = store.now()
        for lane, job in list(self._gathers):
            if queue := store.catalog.queues.get(lane):
                await report_orphans(store, queue.gathers, job)
            self._gathers.remove((lane, job))
        await self._drop_unclaimed_blobs()
        await self._fold_dead_clients()
        await store.bucket.purge_older("i.*", store.now() - WRITE_IDS_KEPT)
        await store.bucket.info()
        self._horizon = store.bucket.seen

    async def _unseen(self, pattern: str) -> AsyncIterator[Record]:
        while self._cursors[pattern] < self._horizon:
            records = await self._store.bucket.page(pattern, self._cursors[pattern])
            for record in records:
                if record.seq <= self._horizon:
                    yield record
            self._cursors[pattern] = min(records[-1].seq, self._horizon) if records else self._horizon

    async def _drop_unclaimed_blobs(self) -> None:
        for record, noticed in list(self._pending_blobs.items()):
            if self._store.now() - noticed >= self._grace:
                await self._store.drop_blobs([Write(record.key, blobs.KEPT, record.seq)])
                del self._pending_blobs[record]

    async def _fold_dead_clients(self) -> None:
        if self._store.bucket.link.steady_for < self._grace:
            return  # a client cut off in mid-commit still needs its receipt
        census = await self._store.census()
        cutoff = census.at - self._grace
        for client, receipt in census.receipts.items():
            if receipt.alive_until < cutoff and f"r.{client}" != FOLDED:
                await self._store.committer.fold(client, silent_since=cutoff)
