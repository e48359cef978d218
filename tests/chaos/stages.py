"""The handlers. Each output says which call made it."""

import time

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


def call(n):
    return n, time.monotonic_ns()
