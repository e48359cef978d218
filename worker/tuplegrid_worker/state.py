"""The state of a stage with `stateBy`: one item for each key, in the dictionary that has the stage's id as its name.

Only the entry whose turn it is touches its key's item, so the commit's check on it is merely a safeguard.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from tuplegrid_space.cells import Column
from tuplegrid_space.change import Change
from tuplegrid_space.entry import fields_of
from tuplegrid_space.errors import Misfit
from tuplegrid_space.keys import digest
from tuplegrid_space.pack import Pack, Stored
from tuplegrid_space.store import Store
from tuplegrid_space.structures.dictionary import KIND, MISSING, item_of, value_of
from tuplegrid_space.structures.shelf import Shelf, Slot
from tuplegrid_worker.plan import Assignment
from tuplegrid_worker.protocol import States


class StatesInHand:
    def __init__(self, store: Store, assignment: Assignment) -> None:
        self._store = store
        self._assignment = assignment
        self._slots: dict[str, tuple[Any, Slot]] = {}

    async def load(self, packs: list[Pack], by: Column | None) -> States:
        """In an ordered queue, each pack is one entry."""
        if not by:
            return {}
        shelf = Shelf(self._store, KIND, self._assignment.id)
        keys = {}
        for pack in packs:
            with suppress(Misfit):  # its runner will say so
                keys[pack.entry_id(0)] = by.key_in(fields_of(pack.entries[0]), text=pack.text)
        slots = await asyncio.gather(*(shelf.get(digest(key)) for key in keys.values()))
        self._slots = dict(zip(keys, zip(keys.values(), slots, strict=True), strict=True))
        return {id: _state_in(slot) for id, (_, slot) in self._slots.items()}

    def change(self, stored: Stored, state: msgspec.Raw, now: float) -> Change:
        key, slot = self._slots[stored.pack.entry_id(0)]
        return slot.replaced_by(item_of(key, MISSING if bytes(state) == b"{}" else state), now)


def _state_in(slot: Slot) -> dict[str, Any]:
    """A client may have put any value there."""
    value = value_of(slot.entry, {})
    return value if isinstance(value, dict) else {"value": value}
