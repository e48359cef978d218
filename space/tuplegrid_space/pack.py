"""The value under an entry key: one or more entries that share the key's every token."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from tuplegrid_space.keys import Key, token_name

CHUNK_BYTES = 512 * 1024


class Blob(msgspec.Struct, frozen=True):
    """Data too large for one message, kept in numbered chunks."""

    id: str
    chunks: int


class Failure(msgspec.Struct, omit_defaults=True):
    stage: str
    error: str
    traceback: str = ""
    at: float = 0


class Pack(msgspec.Struct, omit_defaults=True):
    origin: str
    """With its number, the identity of each entry, which no split or move changes."""
    numbers: list[int]
    written: float
    entries: list[msgspec.Raw] = []
    blob: Blob | None = None
    """Holds the pack's one entry in place of `entries`."""
    text: bool = False
    """The fields are CSV cells."""
    due: float = 0
    expires: float = 0
    readers: list[str] = []
    turn: str = ""
    """The key that keeps the rest of an ordered group waiting for as long as this entry lives."""
    turns: list[str] = []
    """Of a manifest: the turns that its commit ends, which last until all of it is written out."""
    anchors: str = ""
    """A job that is cancelled if this entry's lease ends."""
    attempts: int = 0
    failure: Failure | None = None
    strikes: int = 0
    """How often a process died with these entries in hand, and perhaps others."""
    on_trial: str = ""
    """The stage that is running this entry by itself, so that a death now is its fault."""

    def but(self, **changes: Any) -> Pack:
        return msgspec.structs.replace(self, **changes)

    def pick(self, positions: Iterable[int]) -> Pack:
        chosen = list(positions)
        if len(chosen) == len(self.numbers):
            return self
        return self.but(numbers=[self.numbers[i] for i in chosen], entries=[self.entries[i] for i in chosen])

    def expired(self, now: float) -> bool:
        return 0 < self.expires <= now

    def entry_id(self, position: int) -> str:
        return f"{self.origin}-{self.numbers[position]}"


class Put(NamedTuple):
    """A pack about to be stored. Listeners are told of those that are `new`, and not of moves."""

    key: Key
    pack: Pack
    new: bool = False


class Stored(NamedTuple):
    """A pack as it was seen in the bucket. Its sequence number is the proof that a commit needs."""

    key: Key
    pack: Pack
    seq: int

    @property
    def kind(self) -> str:
        return token_name(self.key.kind)

    @property
    def weight(self) -> int:
        """About how many bytes its entries are."""
        return self.pack.blob.chunks * CHUNK_BYTES if self.pack.blob else sum(map(len, self.pack.entries))

    @property
    def size(self) -> int:
        return len(self.pack.numbers)


encode_pack = msgspec.json.Encoder().encode
_decode_pack = msgspec.json.Decoder(Pack).decode


def parse(key: str, seq: int, data: bytes) -> Stored:
    """Raises ValueError for anything that tuplegrid cannot have written."""
    try:
        pack = _decode_pack(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not pack.numbers or len(pack.numbers) != (1 if pack.blob else len(pack.entries)):
        raise ValueError("its entries and their numbers do not agree")
    return Stored(Key.parse(key), pack, seq)
