"""How many replicas a stage should have: a pure function of what was observed, now and a little earlier."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

_WINDOW_SECONDS = 3.0
"""Rates and service times are measured over this long."""
_CATCH_UP_SECONDS = 1.0
"""A backlog is given enough slots to be gone in this long, which is about what a replica takes to start."""
_STUCK_SECONDS = 0.2
_WORTHWHILE_GAIN = 0.2
"""Growth has paid if it brought this share of the throughput that it would ideally have."""
_CEILING_SECONDS = 300.0

AT_MAX = "at scale.max"


@dataclass(frozen=True)
class Bounds:
    min: int = 0
    max: int = 10
    idle: float = 60.0
    concurrency: int = 1
    batch: int = 1
    rate_limit: float = math.inf


@dataclass(frozen=True)
class Observation:
    at: float
    depth: int
    """Entries waiting or running."""
    high: int = 10_000
    low: int = 5000
    not_due: int = 0
    """Those of them that no slot could start now: delayed, waiting for their turn, or in a leaving replica."""
    replicas: int = 0
    """Including those that are starting."""
    ready: int = 0
    busy_replicas: int = 0
    busy_slots: int = 0
    longest: float = 0
    held_back: bool = False
    calls: float = 0
    """A running total of the entries handled, as `busy_seconds` is of the time that they took."""
    busy_seconds: float = 0


@dataclass(frozen=True)
class Memory:
    window: tuple[Observation, ...] = ()
    service: float | None = None
    wishes: tuple[tuple[float, int], ...] = ()
    """The largest wish of the last `idle` seconds, then the largest since that one, and so on."""
    steady_since: Observation | None = None
    """When the replicas last changed, or the queue was last short of full."""
    before_growth: tuple[int, float] | None = None
    """A number of replicas, and the throughput that it gave."""
    ceiling: tuple[int, float] | None = None
    """A number of replicas that proved no better than fewer, and when."""


@dataclass(frozen=True)
class Decision:
    replicas: int
    note: str
    memory: Memory


def decide(bounds: Bounds, seen: Observation, memory: Memory) -> Decision:
    memory = _measure(seen, memory)
    wish, note = _demand(bounds, seen, memory), ""
    full = max(each.depth for each in memory.window) >= 0.9 * seen.high and not seen.held_back
    memory, may_probe = _probe(seen, memory, full)
    if may_probe:  # feeders are held, so the queue understates the demand
        wish = max(wish, 2 * seen.replicas)

    fillable = math.ceil((seen.depth - seen.not_due) / (bounds.concurrency * bounds.batch))
    limits = [(fillable, "")]
    if memory.service is not None and bounds.rate_limit < math.inf:
        slots = 1.25 * bounds.rate_limit * max(memory.service, seen.longest)
        limits.append((math.ceil(slots / bounds.concurrency), "at its rate limit"))
    if seen.held_back:
        limits.append((seen.replicas, "held back by the next stage"))
    if memory.ceiling:
        limits.append((memory.ceiling[0], "more replicas brought no more throughput"))
    for limit, reason in [*limits, (bounds.max, AT_MAX)]:
        if wish > limit:
            wish, note = limit, reason
    if memory.ceiling or seen.held_back:
        note = limits[-1][1]

    wish = max(wish, seen.busy_replicas, min(seen.depth, 1))
    if seen.depth > seen.low:
        wish = max(wish, seen.replicas)
    recent = memory.wishes or ((seen.at, seen.replicas),)  # a scaler that has just started shrinks nothing
    wishes = (*((at, n) for at, n in recent if n > wish and at > seen.at - bounds.idle), (seen.at, wish))
    replicas = max(wish, min(wishes[0][1], seen.replicas))
    return Decision(min(max(replicas, bounds.min), bounds.max), note, replace(memory, wishes=wishes))


def _measure(seen: Observation, memory: Memory) -> Memory:
    window = (*(each for each in memory.window if each.at >= seen.at - _WINDOW_SECONDS), seen)
    first = window[0] if memory.service is not None else Observation(0, 0)
    if seen.calls > first.calls:
        return replace(
            memory,
            window=window,
            service=(seen.busy_seconds - first.busy_seconds) / (seen.calls - first.calls),
        )
    return replace(memory, window=window)


def _demand(bounds: Bounds, seen: Observation, memory: Memory) -> int:
    runnable, first = seen.depth - seen.not_due, memory.window[0]
    if memory.service is None:
        return math.ceil(runnable / bounds.batch / bounds.concurrency)
    service = max(memory.service, seen.longest / bounds.batch if seen.calls == first.calls else 0)
    arriving = max(seen.depth + seen.calls - first.depth - first.calls, 0) / _WINDOW_SECONDS
    slots = service * (arriving + runnable / _CATCH_UP_SECONDS)
    all_busy = seen.busy_slots >= seen.ready * bounds.concurrency
    if all_busy and seen.longest > max(_STUCK_SECONDS, 3 * memory.service * bounds.batch):
        slots = max(slots, seen.busy_slots + 1)  # the rest must not wait behind a few slow entries
    return math.ceil(slots / bounds.concurrency)


def _probe(seen: Observation, memory: Memory, full: bool) -> tuple[Memory, bool]:
    """While the queue is full, compare the throughput at each size with that at the size before."""
    if not full or (memory.ceiling and seen.at > memory.ceiling[1] + _CEILING_SECONDS):
        return replace(memory, steady_since=None, before_growth=None, ceiling=None), False
    since = memory.steady_since
    if not since or not seen.ready or not since.ready == seen.ready == seen.replicas:
        return replace(memory, steady_since=seen), False
    if (
        memory.ceiling
        or memory.service is None
        or seen.at - since.at < max(_WINDOW_SECONDS, 5 * memory.service)
    ):
        return memory, False
    throughput = (seen.calls - since.calls) / (seen.at - since.at)
    if memory.before_growth and seen.ready > memory.before_growth[0]:
        fewer, earlier = memory.before_growth
        if throughput < earlier * (1 + _WORTHWHILE_GAIN * (seen.ready / fewer - 1)):
            return replace(memory, ceiling=(seen.ready, seen.at)), False
    return replace(memory, before_growth=(seen.ready, throughput)), True
