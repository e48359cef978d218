"""Follows keys from the start of the stream, to learn whether any entry is left under a filter."""

from __future__ import annotations

from collections.abc import Callable

from tuplegrid_space.keys import Key
from tuplegrid_space.store import Store


class Trail:
    """Whatever a commit writes lands beyond the cursor, so no entry can slip past by moving."""

    def __init__(self, store: Store, pattern: Key, counts: Callable[[Key], bool] = lambda _: True) -> None:
        self._store = store
        self._pattern = str(pattern)
        self._counts = counts
        self._cursor = 0

    async def is_clear(self) -> bool:
        store, page = self._store, 1
        while records := await store.bucket.page(self._pattern, self._cursor, page):
            for record in records:
                stored = await store.unpack(record)
                if stored and self._counts(stored.key) and await store.confirm(stored):
                    return False
                self._cursor = record.seq
            page = min(page * 32, 1000)
        return True
