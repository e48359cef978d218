"""A change to the space, and the messages that make it."""

from __future__ import annotations

from collections import Counter

import msgspec

from tuplegrid_space.census import Tallies, add_tallies
from tuplegrid_space.errors import Conflict
from tuplegrid_space.filing import Drafts
from tuplegrid_space.keys import Key
from tuplegrid_space.messages import Write
from tuplegrid_space.pack import Put, Stored, encode_pack


class Change(msgspec.Struct, omit_defaults=True):
    """All of it happens, or none: none if any pack in `takes` is no longer as it was seen."""

    takes: list[Stored] = []
    puts: list[Put] = []
    drafts: list[Drafts] = []
    notes: list[Write] = []
    """Keys that hold no entries: checkpoints, turns, the ids of idempotent writes."""
    tallies: Tallies = {}
    reads: list[tuple[Key, str]] = []
    """Packs that must still be read-locked by these holders, and are then released."""

    def extend(self, other: Change) -> None:
        self.takes += other.takes
        self.reads += other.reads
        self.puts += other.puts
        self.drafts += other.drafts
        self.notes += other.notes
        add_tallies(self.tallies, other.tallies)


def blob_key(blob: str, part: object) -> str:
    return f"b.{blob}.{part}"


def to_writes(change: Change) -> list[Write]:
    """New values come first, so that a batch cut short by a power failure repeats work and loses none."""
    taken = {str(stored.key): stored.seq for stored in change.takes}
    if len(taken) < len(change.takes):
        raise Conflict("a pack was taken twice, so one of the two is out of date")
    writes = []
    for put in change.puts:
        key = str(put.key)
        expect = taken.pop(key, None)
        writes.append(Write(key, encode_pack(put.pack), expect, fresh=expect is None, new=put.new))
    writes += change.notes
    writes += [Write(key, expect=seq) for key, seq in taken.items()]
    if attached := _attachments(change.takes):
        writes += [Write(key) for key in attached - _attachments(change.puts)]
    return writes


def _attachments(values: list[Stored] | list[Put]) -> set[str]:
    """Keys that live exactly as long as some pack refers to them."""
    packs = [value.pack for value in values]
    refs = {blob_key(pack.blob.id, "ref") for pack in packs if pack.blob}
    return refs | {turn for pack in packs for turn in (pack.turn, *pack.turns) if turn}


def to_counts(change: Change) -> Counter[str]:
    counts: Counter[str] = Counter()
    for put in change.puts:
        counts[put.key.cell] += len(put.pack.numbers)
    for stored in change.takes:
        counts[stored.key.cell] -= stored.size
    return counts
