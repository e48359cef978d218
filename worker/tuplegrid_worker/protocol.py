"""What a supervisor and its runner say to each other, over three pipes.

The runner writes a line to the journal after every call, which wakes nobody, and rings the bell when a
task ends. The supervisor can so see how far a task has got even while a handler holds the GIL, and has
every finished result even if the runner then crashes.
"""

from __future__ import annotations

from enum import StrEnum
from typing import Any

import msgspec

from tuplegrid_space.cells import Column
from tuplegrid_space.entry import Schema
from tuplegrid_space.pack import Pack
from tuplegrid_worker.plan import Assignment

LENGTH_BYTES = 4
HELLO = -1

States = dict[str, dict[str, Any]]
"""With `stateBy`: by entry id, the state of its key."""


class Setup(msgspec.Struct):
    """The first thing that a runner is sent."""

    assignment: Assignment
    folder: str
    hold: str


class Task(msgspec.Struct, array_like=True):
    """Entries to handle in order, `step` to a call."""

    id: int
    until: float
    """No call starts after this monotonic time, so from then on the rest can go to others unasked."""
    step: int
    job: str
    packs: list[tuple[str, Pack]]
    """Each with its kind."""
    states: States


class Fate(StrEnum):
    DONE = "done"
    FAILED = "failed"
    REJECTED = "rejected"
    DEFERRED = "deferred"
    NOT_STARTED = "not started"
    CRASHED = "crashed"  # the process died, and nothing else was running in it
    SUSPECT = "suspect"  # the process died, and other calls were running too


class Detail(msgspec.Struct, omit_defaults=True):
    fate: Fate = Fate.DONE
    error: str = ""
    traceback: str = ""
    after: float = 0
    schemas: list[Schema | None] = []
    """For each output, its schema if it keeps its own kind."""
    change: msgspec.Raw = msgspec.Raw()
    """What the handler did through its context."""
    state: msgspec.Raw = msgspec.Raw()
    """With `stateBy`, its key's new state."""
    tallies: dict[str, float] = {}
    slots: int = 0
    is_async: bool = False
    state_by: Column | None = None


class Line(msgspec.Struct, array_like=True, gc=False):
    """A task's first line says that it has begun, and each later one is the outcome of one call."""

    task: int
    at: float
    outputs: list[msgspec.Raw]
    detail: Detail | None

    @property
    def fate(self) -> Fate:
        return self.detail.fate if self.detail else Fate.DONE


encode = msgspec.json.Encoder().encode
decode_lines = msgspec.json.Decoder(Line).decode_lines
decode_task = msgspec.json.Decoder(Task).decode


def frame(message: Setup | Task) -> bytes:
    data = encode(message)
    return len(data).to_bytes(LENGTH_BYTES) + data
