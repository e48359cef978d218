"""`notify`: matching entries as they are written, however soon they are taken again."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Generic, Self, TypeVar

from tuplegrid_space.bucket import CATALOG
from tuplegrid_space.durations import Duration, deadline_of
from tuplegrid_space.errors import Conflict, Missed
from tuplegrid_space.finder import Finder
from tuplegrid_space.keys import Key, State, token_name
from tuplegrid_space.messages import Record
from tuplegrid_space.pack import Stored, parse
from tuplegrid_space.search import READABLE, Match, Search, Seen, select
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import wait_for
from tuplegrid_space.template import Template

T = TypeVar("T")

_MOST_UNREAD_BYTES = 256 * 2**20


def _has_appeared(stored: Stored) -> bool:
    """One that is held, or waits for its next attempt, will not be announced again."""
    return stored.key.state in (*READABLE, State.HELD) or (
        stored.key.state == State.LATER and bool(stored.pack.failure)
    )


class AsyncListener(Generic[T]):
    """An iterator of entries. Where it may have missed some it raises Missed, and can then be read on."""

    def __init__(self, store: Store, template: Template[T], *, existing: bool = False) -> None:
        """With `existing`, it begins with the matches that are there already."""
        self._store = store
        self._template = template
        self._unread: deque[Record | Missed] = deque()
        self._unread_bytes = 0
        self._entries: deque[T] = deque()
        self.kind = ""
        """That of the entry last returned."""
        self._arrived = asyncio.Event()
        self._subscription = AsyncExitStack()
        self.closed = False
        self._scanned: dict[str, dict[int, Seen]] = defaultdict(dict)
        """By origin and sequence number. What was written while existing entries were read comes both ways."""
        self._scanned_through = 0
        self._existing = Search(store, [template], _has_appeared).everything() if existing else None

    async def start(self, finder: Finder) -> Self:
        # Every kind, because a subtype's first entry can arrive before a subscription to it could.
        patterns = [str(Key(state=State.READY)), str(Key(state=State.PARKED)), CATALOG]
        lost = Missed("the connection or the leader changed, so entries may have been missed")
        listening = self._store.bucket.listening(patterns, self._receive, lambda: self._push(lost))
        await self._subscription.enter_async_context(listening)
        self._subscription.enter_context(finder.tending())
        self._store.endings.add(self.close)
        await self._store.refresh()  # also proves that the server has the subscription
        return self

    def _receive(self, record: Record, new: bool) -> None:
        if record.key == CATALOG:
            self._store.adopt_catalog(record)
        elif new and self._is_wanted(record):
            if self._unread_bytes > _MOST_UNREAD_BYTES:
                self._push(Missed("the listener fell 256 MiB behind, so entries were missed"))
            else:
                self._unread_bytes += len(record.data)
                self._push(record)

    def _is_wanted(self, record: Record) -> bool:
        with suppress(ValueError):
            kind = token_name(Key.parse(record.key).kind)
            return not self._template.kind or kind in self._store.catalog.family(self._template.kind)
        return False

    def _push(self, item: Record | Missed) -> None:
        if isinstance(item, Record) or not self._unread or isinstance(self._unread[-1], Record):
            self._unread.append(item)
        self._arrived.set()

    async def get(self, timeout: Duration | None = None) -> T | None:
        """The next entry, or None if none comes in time or the listener is closed."""
        deadline = deadline_of(timeout)
        while not self._entries:
            self._arrived.clear()
            if self.closed:
                return None
            if self._existing:
                await self._open_existing(self._existing)
            elif self._unread:
                await self._open(self._unread.popleft())
            else:
                self._store.bucket.link.raise_if_closed()
                if not await wait_for(self._arrived, deadline - time.monotonic()):
                    return None
        return self._entries.popleft()

    async def get_many(self, timeout: Duration | None) -> list[T]:
        """The next entry, and those that came with it."""
        if (first := await self.get(timeout)) is None:
            return []
        entries, self._entries = [first, *self._entries], deque()
        return entries

    async def _open_existing(self, matches: AsyncIterator[Match]) -> None:
        if match := await anext(matches, None):
            self.kind = match.stored.kind
            self._entries.extend(match.entries)
            stored = match.stored
            self._scanned[stored.pack.origin].setdefault(stored.seq, Seen()).add(stored, match.positions)
            self._scanned_through = max(self._scanned_through, stored.seq)
        else:
            self._existing = None

    async def _open(self, item: Record | Missed) -> None:
        if isinstance(item, Missed):
            raise item
        self._unread_bytes -= len(item.data)
        stored = parse(*item)
        try:
            raw = await self._store.entries(stored)
        except Conflict:
            raise Missed("an entry over 512 KiB was taken before the listener could fetch it") from None
        found = list(select(self._store.catalog, [self._template], stored.kind, raw, stored.pack.text))
        if stored.seq > self._scanned_through:
            self._scanned.clear()
        for seq, seen in self._scanned.get(stored.pack.origin, {}).items():
            if seq >= stored.seq:  # or else the entry has been changed since
                found = [(position, entry) for position, entry in found if not seen.has(stored, position)]
        self.kind = stored.kind
        self._entries.extend(entry for _, entry in found)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if (entry := await self.get()) is None:
            raise StopAsyncIteration
        return entry

    async def close(self) -> None:
        self.closed = True
        self._store.endings.discard(self.close)
        self._arrived.set()
        await self._subscription.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
