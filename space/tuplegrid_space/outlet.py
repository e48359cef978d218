"""How a pipeline's inputs, and a stage's outputs, get their kind and their fixed fields."""

from __future__ import annotations

from typing import Any

import msgspec

from tuplegrid_space.entry import Entry, Fields, Schema, encode, fields_of


class Outlet(msgspec.Struct, omit_defaults=True):
    kind: str
    """The kind of a dict."""
    recast: bool = False
    """An Entry of an unrelated class becomes that kind too."""
    set: Fields = {}
    onward: bool = False

    def schema_of(self, entry: object) -> Schema | None:
        """The entry's own, if it keeps its kind."""
        return entry.__schema__ if isinstance(entry, Entry) and self.keeps(entry.__schema__) else None

    def keeps(self, schema: Schema) -> bool:
        return not self.recast or self.kind in (schema.kind, *schema.bases)

    def encode(self, entry: Any) -> msgspec.Raw:
        if not self.set:
            return encode(entry)
        return encode((entry if isinstance(entry, dict) else fields_of(encode(entry))) | self.set)


def input_kind(pipeline: str) -> str:
    """The kind that a first stage with no `take` takes."""
    return f"{pipeline}/_input"
