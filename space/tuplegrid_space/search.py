"""Finds the stored entries that match templates, by scanning with a cursor. No consumer is involved.

Every change to a pack moves it to the end of the stream, so a cursor never has to go back.
"""

from __future__ import annotations

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from tuplegrid_space.catalog import Catalog, Kind
from tuplegrid_space.entry import class_for, decode, fields_of
from tuplegrid_space.errors import Conflict
from tuplegrid_space.keys import Key, State, name_token, value_token
from tuplegrid_space.pack import Stored
from tuplegrid_space.store import Store
from tuplegrid_space.template import Template, equalities, matches

TAKEABLE = (State.READY, State.PARKED)
READABLE = (*TAKEABLE, State.SHARED)
MOST_PACKS = 400
"""In one take, which must fit one batch."""


class Match(NamedTuple):
    stored: Stored
    positions: list[int]
    raw: list[msgspec.Raw]
    entries: list[Any]

    def pick(self, chosen: list[int]) -> Match:
        positions, raw, entries = self[1:]
        return Match(
            self.stored,
            [positions[i] for i in chosen],
            [raw[i] for i in chosen],
            [entries[i] for i in chosen],
        )


class Seen:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = defaultdict(int)
        """For each origin, a bit for each number."""

    def has(self, stored: Stored, position: int) -> bool:
        return bool(self._numbers[stored.pack.origin] >> stored.pack.numbers[position] & 1)

    def add(self, stored: Stored, positions: Sequence[int]) -> list[int]:
        """Returns the indexes of those positions whose entries are new."""
        new = [i for i, position in enumerate(positions) if not self.has(stored, position)]
        self._numbers[stored.pack.origin] |= sum(1 << stored.pack.numbers[position] for position in positions)
        return new


def patterns_for(catalog: Catalog, template: Template[Any]) -> Iterator[Key]:
    """Filters that together cover every key under which a match can be."""
    if not template.kind:
        yield Key()
        return
    wanted = equalities(template.where)
    for kind in catalog.family(template.kind):
        known = catalog.kinds.get(kind, Kind())
        tokens = tuple(value_token(wanted[field]) if field in wanted else "*" for field in known.index)
        if set(tokens) <= {"*"}:
            yield Key(kind=name_token(kind))
        else:
            for width in reversed(known.widths):
                yield Key(kind=name_token(kind), indexed=tokens[:width], id="*")


def select(
    catalog: Catalog,
    templates: Sequence[Template[Any]],
    kind: str,
    entries: Sequence[msgspec.Raw],
    text: bool = False,
) -> Iterator[tuple[int, Any]]:
    """The position and the decoded form of each entry that matches."""
    lineage = ("", kind, *catalog.kinds.get(kind, Kind()).bases)
    applicable = [(t.where, class_for(kind, t.cls)) for t in templates if t.kind in lineage]
    for position, entry in enumerate(entries if applicable else ()):
        for where, cls in applicable:
            if not where or matches(where, fields_of(entry)):
                yield position, decode(entry, cls, text=text)
                break


class Search:
    def __init__(
        self,
        store: Store,
        templates: Sequence[Template[Any]],
        eligible: Callable[[Stored], bool],
        *,
        for_taking: bool = False,
    ):
        self.templates = templates
        self.looking = asyncio.Lock()
        """Callers in one process take turns, and so never conflict with each other."""
        self.first_in_line = asyncio.Lock()
        """Of all the callers that wait on these templates, only one looks when something changes."""
        self._store = store
        self._eligible = eligible
        self._for_taking = for_taking
        self._cursors: dict[str, int] = defaultdict(int)
        self._ahead: dict[Key, Stored] = {}
        self._contended = False

    def patterns(self) -> list[str]:
        catalog = self._store.catalog
        return list(dict.fromkeys(str(key) for each in self.templates for key in patterns_for(catalog, each)))

    async def find(self, limit: int) -> list[Match]:
        """Up to `limit` matching entries, in packs that were current a moment ago."""
        found: dict[Key, Match] = {}
        page = 64 if self._contended else 1 if limit == 1 else min(limit, MOST_PACKS)
        trusted = False
        while True:
            unseen = (stored for key, stored in self._ahead.items() if key not in found)
            if candidates := _enough(unseen, limit, MOST_PACKS - len(found)):
                current = candidates if trusted else await self._store.current(candidates)
                self._contended |= len(current) < len(candidates)
                for stored in current:
                    if limit and (match := await self._match(stored, limit)):
                        found[stored.key] = match
                        limit -= len(match.positions)
                for stored in candidates:
                    if stored.key not in found and limit:
                        del self._ahead[stored.key]
            elif not await self._read_ahead(page):
                break
            else:
                # A page of one comes straight from the leader, and a take's commit checks it again.
                trusted = self._for_taking and page == 1
                page = min(page * 8, 1000)
            if not limit or len(found) == MOST_PACKS or any(m.stored.pack.blob for m in found.values()):
                break
        return list(found.values())

    async def _read_ahead(self, page: int) -> bool:
        bucket = self._store.bucket
        for pattern in self.patterns():
            committed = bucket.seen
            records = await bucket.page(pattern, self._cursors[pattern], page)
            if not records:
                self._cursors[pattern] = max(self._cursors[pattern], committed)
                continue
            packs = [stored for record in records if (stored := await self._store.unpack(record))]
            if self._contended:  # other takers want the oldest too
                random.shuffle(packs)
            self._ahead.update((stored.key, stored) for stored in packs if self._may_match(stored))
            self._cursors[pattern] = records[-1].seq
            return True
        self._contended = False
        return False

    def _may_match(self, stored: Stored) -> bool:
        found = select(self._store.catalog, self._as_dicts, stored.kind, stored.pack.entries)
        return self._eligible(stored) and (bool(stored.pack.blob) or next(found, None) is not None)

    @property
    def _as_dicts(self) -> list[Template[Any]]:
        return [Template(each.kind, each.where, dict) for each in self.templates]

    async def _match(self, stored: Stored, limit: int | None = None) -> Match | None:
        if stored.pack.expired(self._store.now()):
            return None
        try:
            raw = await self._store.entries(stored)
        except Conflict:
            return None
        chosen = list(
            islice(select(self._store.catalog, self.templates, stored.kind, raw, stored.pack.text), limit)
        )
        positions = [position for position, _ in chosen]
        return (
            Match(stored, positions, [raw[i] for i in positions], [e for _, e in chosen]) if chosen else None
        )

    def consumed(self, taken: Sequence[Match], written: Sequence[Stored]) -> None:
        """What is left of a pack stays first, which keeps a lone taker's entries in the order written."""
        for match in taken:
            self._ahead.pop(match.stored.key, None)
        keys = {match.stored.key for match in taken}
        self._ahead = {s.key: s for s in written if s.key in keys and self._eligible(s)} | self._ahead

    async def everything(self) -> AsyncIterator[Match]:
        """Each entry that matches throughout, once, even if it moves meanwhile."""
        seen = Seen()
        for pattern in self.patterns():
            async for packs in self._store.scan(pattern):
                for stored in await self._store.current(filter(self._may_match, packs)):
                    if (match := await self._match(stored)) and (new := seen.add(stored, match.positions)):
                        yield match.pick(new)


def _enough(packs: Iterator[Stored], entries: int, most: int) -> list[Stored]:
    chosen = []
    for stored in islice(packs, most):
        chosen.append(stored)
        if (entries := entries - stored.size) <= 0:
            break
    return chosen
