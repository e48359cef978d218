"""A simulation of the real scaling rule on a bursty day, beside models of KEDA's and Numaflow's defaults."""

import math
import random
from collections import deque
from dataclasses import dataclass

from harness import report

from tuplegrid_operator.rule import Bounds, Memory, Observation, decide

STEP, START_SECONDS, MOST, HOURS = 0.25, 3.0, 20, 6


def trace(seed):
    """(arrival, seconds of work). About every 15 minutes, 200 to 4,000 one-second entries come within 1 to 120 s."""
    chance, at, entries = random.Random(seed), 0.0, []
    while (at := at + chance.expovariate(1 / 900)) < HOURS * 3600:
        length = chance.uniform(1, 120)
        entries += [
            (at + chance.uniform(0, length), chance.uniform(0.5, 1.5))
            for _ in range(chance.randint(200, 4000))
        ]
    return sorted(entries)


def tuplegrid():
    memory = Memory()

    def rule(seen):
        nonlocal memory
        if seen.at % 0.5:
            return seen.replicas
        decision = decide(Bounds(max=MOST), seen, memory)
        memory = decision.memory
        return decision.replicas

    return rule


def keda():
    """Polls every 30 s, and goes to zero after 300 s. Between 1 and the most, an HPA acts every 15 s: it aims
    at 5 waiting entries a replica, at most doubles or adds 4, and shrinks to its highest wish of 300 s."""
    wishes, active_at = deque(maxlen=20), -math.inf

    def rule(seen):
        nonlocal active_at
        replicas, waiting = seen.replicas, seen.depth - seen.busy_slots
        if seen.at % 30 == 0:
            active_at = seen.at if waiting else active_at
            replicas = 0 if seen.at - active_at >= 300 else max(replicas, 1)
        if seen.at % 15 == 7 and replicas:
            wishes.append(max(1, math.ceil(waiting / 5)))
            grown = min(wishes[-1], max(2 * replicas, replicas + 4), MOST)
            replicas = max(grown, min(max(wishes), replicas))
        return replicas

    return rule


def numaflow():
    """A source: aims to finish what is pending in 20 s, by averages over 120 s; moves by 2 every 90 s; and at
    zero, starts one replica every 120 s to look."""
    history, changed_at = deque(maxlen=int(120 / STEP)), -math.inf

    def rule(seen):
        nonlocal changed_at
        history.append(seen)
        if seen.at % 30 or seen.at - changed_at < (90 if seen.replicas else 120):
            return seen.replicas
        pending, rate = (
            sum(each.depth for each in history) / len(history),
            (seen.calls - history[0].calls) / 120,
        )
        if not seen.replicas:
            wish = 1
        elif rate:
            wish = max(1, round(pending / rate / 20 * seen.ready))
        else:
            wish = seen.replicas if pending else 0
        replicas = min(max(wish, seen.replicas - 2), seen.replicas + 2, MOST)
        changed_at = seen.at if replicas != seen.replicas else changed_at
        return replicas

    return rule


@dataclass
class Replica:
    ready_at: float
    free_at: float
    work: float = 0


def simulate(rule, entries):
    """Returns the replica-seconds used over the seconds of work, and the 95th-percentile wait.

    No rule is charged for work that it interrupts: every replica that is removed finishes its entry.
    """
    coming, queue, replicas, waits = deque(entries), deque(), [], []
    now = cost = calls = busy_seconds = 0.0
    while coming or queue or now < entries[-1][0] + 900:
        while coming and coming[0][0] <= now:
            queue.append(coming.popleft())
        for replica in replicas:
            if replica.free_at <= now:
                calls, busy_seconds, replica.work = calls + bool(replica.work), busy_seconds + replica.work, 0
                if queue:
                    arrival, replica.work = queue.popleft()
                    start = max(replica.free_at, arrival, now - STEP)
                    waits.append(start - arrival)
                    replica.free_at = start + replica.work
        busy, ready = sum(bool(r.work) for r in replicas), sum(r.ready_at <= now for r in replicas)
        seen = Observation(
            now,
            len(queue) + busy,
            replicas=len(replicas),
            ready=ready,
            busy_replicas=busy,
            busy_slots=busy,
            calls=calls,
            busy_seconds=busy_seconds,
        )
        wanted = rule(seen)
        replicas.sort(key=lambda replica: -replica.work)
        cost += sum(max(r.free_at - now, 0) for r in replicas[wanted:] if r.work) + STEP * wanted
        replicas = replicas[:wanted] + [
            Replica(now + START_SECONDS, now + START_SECONDS) for _ in range(wanted - len(replicas))
        ]
        now += STEP
    return cost / sum(work for _, work in entries), sorted(waits)[int(0.95 * len(waits))]


if __name__ == "__main__":
    for model in (tuplegrid, keda, numaflow):
        costs, waits = zip(*(simulate(model(), trace(seed)) for seed in range(5)), strict=True)
        report(f"{model.__name__}, replica-seconds against the ideal", *costs, unit="x")
        report(f"{model.__name__}, 95th-percentile wait", *waits, unit="s")
