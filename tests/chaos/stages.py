"""The handlers. Each output says which call made it."""

import time
from collections.abc import Iterator

from tuplegrid import Context

PARTS = 8


def stamp(entry):
    if "fill" in entry and entry["fill"] != filling(entry["n"], len(entry["fill"])):
        raise ValueError("a large entry was damaged")
    return entry | {"stamp": time.monotonic_ns()}


def filling(n, length):
    return (f"{n:07}," * (length // 8 + 1))[:length]


def linger(entry):
    """Now and then, for long enough that its entry gets locked."""
    time.sleep(0.3 if entry["n"] % 20 == 7 else 0.002)
    return stamp(entry)


def spread(entry):
    return [entry | {"part": part} for part in range(PARTS)]


def count(entry, context: Context):
    context.state["count"] = context.state.get("count", 0) + 1
    return stamp(entry | context.state)


def count_all(entries: Iterator[dict]):
    gathered = list(entries)
    return [entry | {"count": len(gathered)} for entry in gathered]


def stamp_all(entries: Iterator[dict]):
    now = time.monotonic_ns()
    return [entry | {"stamp": now} for entry in entries]


def call(n):
    return n, time.monotonic_ns()
