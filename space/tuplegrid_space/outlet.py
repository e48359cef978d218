"""How a pipeline's inputs, and a stage's outputs, get their kind and their fixed fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from tuplegrid_space.catalog import Queue
from tuplegrid_space.entry import Entry, Fields, Schema, encode, fields_of
from tuplegrid_space.filing import Drafts
from tuplegrid_space.template import matches


class Outlet(msgspec.Struct, omit_defaults=True):
    kind: str
    """The kind of a dict."""
    recast: bool = False
    """An Entry of an unrelated class becomes that kind too."""
    set: Fields = {}
    onward: bool = False
    copies: tuple[Queue, ...] = ()
    """Of a broadcast: for each reader, the kind of its copies and which of them it wants."""

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset([self.kind, *(copy.kinds[0] for copy in self.copies)])

    def schema_of(self, entry: object) -> Schema | None:
        """The entry's own, if it keeps its kind."""
        return entry.__schema__ if isinstance(entry, Entry) and self.keeps(entry.__schema__) else None

    def keeps(self, schema: Schema) -> bool:
        return not self.recast or self.kind in (schema.kind, *schema.bases)

    def encode(self, entry: Any) -> msgspec.Raw:
        if not self.set:
            return encode(entry)
        return encode((entry if isinstance(entry, dict) else fields_of(encode(entry))) | self.set)

    def drafts(self, schema: Schema | None, entries: list[msgspec.Raw], job: str) -> Iterator[Drafts]:
        """What no reader of a broadcast wants is a result."""
        copied: list[int] = []
        for copy in self.copies:
            wanted = [
                i
                for i, entry in enumerate(entries)
                if not copy.where or matches(copy.where, fields_of(entry))
            ]
            copied += wanted
            if wanted:
                yield Drafts(Schema(copy.kinds[0]), [entries[i] for i in wanted], job, onward=True)
        if copied:
            entries = [entries[i] for i in sorted({*range(len(entries))}.difference(copied))]
        if entries:
            yield Drafts(schema or Schema(self.kind), entries, job, onward=self.onward)


def input_kind(pipeline: str) -> str:
    """The kind that a first stage with no `take` takes."""
    return f"{pipeline}/_input"
