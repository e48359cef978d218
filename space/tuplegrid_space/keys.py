"""The keys of entries. A key says where its entries are, so that every search is a subject filter.

docs/format.md describes each token.
"""

from __future__ import annotations

import os
import re
from enum import StrEnum
from hashlib import blake2b
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tuplegrid_space.errors import Invalid
from tuplegrid_space.template import canonical

NONE = "_"
SPACE_NAME = "^[A-Za-z0-9][A-Za-z0-9_-]{0,127}$"


class Phase(StrEnum):
    WORK = "w"  # a stage has yet to process it
    REST = "r"  # no stage wants it: a result, or plain content of the space
    GATHERED = "g"  # it waits for the rest of its job
    DEAD = "d"


class State(StrEnum):
    READY = "ready"
    HELD = "held"  # taken by a transaction or a worker that has not yet committed
    SHARED = "shared"  # read by open transactions
    LATER = "later"  # delayed, or waiting for its next attempt
    PARKED = "parked"  # waiting for its turn in an ordered group
    DEAD = "dead"
    MANIFEST = "manifest"  # the unwritten rest of a very large commit
    MEMBER = "member"  # of a gather
    UNSEALED = "unsealed"  # a barrier whose job is still being fed
    WAITING = "waiting"  # a barrier whose job has work left upstream
    SPENT = "spent"  # a barrier that has fired, and whose members are being removed
    FIXED = "fixed"  # part of a shared structure


class Key(NamedTuple):
    """Tokens left at their default are wildcards, which makes a partial Key a filter."""

    phase: str = "*"
    state: str = "*"
    lane: str = "*"
    kind: str = "*"
    routing: str = "*"
    mark: str = "*"
    job: str = "*"
    group: str = "*"
    indexed: tuple[str, ...] = ()
    id: str = ">"

    def __str__(self) -> str:
        return ".".join(("e", *self[:8], *self.indexed, self.id))

    @classmethod
    def parse(cls, text: str) -> Key:
        _, phase, state, lane, kind, routing, mark, job, group, *indexed, identity = text.split(".")
        return cls(phase, state, lane, kind, routing, mark, job, group, tuple(indexed), identity)

    @property
    def cell(self) -> str:
        """The leading tokens, by which entries are counted. A space has few distinct cells."""
        return ".".join(self[:6])

    @classmethod
    def of_cell(cls, cell: str) -> Key:
        phase, state, lane, kind, routing, mark = cell.split(".")
        return cls(phase, state, lane, kind, routing, mark)

    @property
    def queues(self) -> list[str]:
        """The queues that compete for these entries."""
        return [] if self.lane == NONE or self.phase == Phase.GATHERED else self.lane.split("-")


def check_job_id(id: str) -> str:
    if not (isinstance(id, str) and re.fullmatch(r"[0-9a-f]{20}", id)):
        raise Invalid(f"{id!r} is not a job's id")
    return id


def new_id() -> str:
    return os.urandom(10).hex()


def digest(value: Any, size: int = 16) -> str:
    return blake2b(canonical(value), digest_size=size).hexdigest()


_is_plain = re.compile(r"[A-Za-z0-9_-]{0,32}").fullmatch


def value_token(value: Any) -> str:
    """A field's value as one key token: readable where it can be, and never shared by unequal values."""
    if isinstance(value, str):
        if _is_plain(value):
            return f"s{value}"
    elif _is_plain(text := canonical(value).decode()):
        return f"j{text}"
    return f"h{digest(value)}"


def name_token(name: str) -> str:
    """A name as one key token, reversibly."""
    return quote(name).replace(".", "%2E").replace("~", "%7E").replace("%", "=")


def token_name(token: str) -> str:
    return unquote(token.replace("=", "%"))
