"""The names of the running totals that workers keep for each stage."""

from enum import StrEnum


class Outcome(StrEnum):
    DONE = "done"
    FAILED = "failed"  # and will be tried again
    DEFERRED = "deferred"  # the handler raised Retry
    DEAD = "dead"


WRITTEN = "written"
HELD_BACK_SECONDS = "held_back_seconds"
HANDLER, WAIT = "handler", "wait"
BUCKETS = (
    0.0001,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    300,
    1800,
    7200,
)
"""Upper bounds, in seconds, of the two histograms. The tallies hold their indexes, so only append."""
TASKS, CPU_SECONDS = "tasks:", "cpu_seconds:"
"""Followed by the name of whoever submitted the code."""
FEEDS = "feeds:"
"""Followed by a queue's id: how many entries the stage has written to it."""


def bucket(histogram: str, index: int) -> str:
    return f"{histogram}:{index}"


def seconds(histogram: str) -> str:
    return f"{histogram}_seconds"


def calls(tallies: dict[str, float]) -> float:
    """How many entries the handler has been given, whatever came of them."""
    return sum(tallies.get(outcome, 0) for outcome in Outcome)
