"""Judges a history. It is a pure function: it sees nothing but the events."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise, product
from statistics import median
from typing import NamedTuple

from chaos import history as events
from chaos.workloads import ACCOUNTS, GATHER, KEYS, OPENING_BALANCE, WORKLOADS

RESUME_SECONDS = 15.0
_SOAK_SECONDS, _MOST_GROWTH = 600, 1.25


class Violation(NamedTuple):
    kind: str
    workload: str
    detail: str


@dataclass
class Verdict:
    violations: list[Violation] = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    acknowledged: Counter = field(default_factory=Counter)
    """Entries, calls or transfers, by workload."""
    slowest: dict = field(default_factory=dict)
    """The most seconds from a repair to progress, by workload."""
    memory: dict = field(default_factory=dict)
    """Median resident bytes in the second and the last quarter of the run, by role."""


def check(history):
    by_type, verdict = defaultdict(list), Verdict()
    for event in history:
        by_type[type(event)].append(event)
    faults = by_type[events.Fault]
    verdict.faults.update(fault.name for fault in faults)
    jobs = _jobs(by_type)
    for job in jobs:
        verdict.acknowledged[job.offered.workload] += job.acknowledged
        verdict.violations += _check_job(job)
    committed = [each for each in by_type[events.Concluded] if each.committed]
    verdict.acknowledged.update(each.workload for each in committed)
    for audit in by_type[events.Audited]:
        verdict.violations += _check_transfers(by_type[events.Attempted], by_type[events.Concluded], audit)
    for counted in by_type[events.Counted]:
        verdict.violations += _check_states(by_type[events.Read], counted)

    progress = [*by_type[events.Read], *committed]
    for workload, what, moments in _timelines(jobs, progress, by_type[events.Loaded]):
        excuses = [fault for fault in faults if fault.workload in (workload, events.EVERYONE)]
        for start, end in pairwise(sorted(moments)):
            seconds = _longest_calm(start, end, excuses)
            verdict.slowest[workload] = max(seconds, verdict.slowest.get(workload, 0))
            if seconds > RESUME_SECONDS:
                detail = (
                    f"{what} stood still from {start:.1f} to {end:.1f}, {seconds:.1f} s of it with no fault"
                )
                verdict.violations.append(Violation("slow", workload, detail))

    verdict.memory = _memory(samples := by_type[events.Memory])
    for role, (early, late) in verdict.memory.items():
        if samples[-1].at - samples[0].at > _SOAK_SECONDS and late > early * _MOST_GROWTH:
            verdict.violations.append(Violation("growing", role, f"from {early:,.0f} to {late:,.0f} bytes"))
    for crash in by_type[events.Crashed]:
        if "cannot connect" not in crash.last_words:  # one that starts during an outage says so, and ends
            verdict.violations.append(
                Violation("crashed", crash.workload, f"{crash.name}, {crash.last_words}")
            )
    for left in by_type[events.LeftOver]:
        verdict.violations += [Violation("left over", left.workload, name) for name in left.names]
    return verdict


@dataclass
class Job:
    offered: events.Offered
    acknowledged: int
    """Entries below this number must have their results."""
    possible: int
    """Those from this number on must have none."""
    reads: list[events.Read]
    ended_at: float
    abandoned: bool


def _jobs(by_type):
    accepted = {each.job: each for each in by_type[events.Accepted]}
    abandoned = {each.job for each in by_type[events.Abandoned]}
    reads, ended_at = defaultdict(list), defaultdict(lambda: math.inf)
    for read in by_type[events.Read]:
        reads[read.job].append(read)
    for end in [*by_type[events.Finished], *by_type[events.Abandoned]]:
        ended_at[end.job] = min(ended_at[end.job], end.at)
    jobs = []
    for offer in by_type[events.Offered]:
        answer = accepted.get(offer.job)
        count = answer.count if answer else 0
        possible = count if answer and answer.certain else offer.size
        jobs.append(
            Job(offer, count, possible, reads[offer.job], ended_at[offer.job], offer.job in abandoned)
        )
    return jobs


def _check_job(job):
    name, workload = job.offered.workload, WORKLOADS[job.offered.workload]

    def violations(kind, numbers):
        if numbers := sorted(set(numbers)):
            yield Violation(kind, name, f"job {job.offered.job}: {len(numbers)} entries, from {numbers[0]}")

    stamps, seen, doubled = {}, set(), []
    for read in job.reads:
        for n, stamp, part, _ in read.results:
            if stamps.setdefault((n, part), stamp) != stamp or (read.reading, n, part) in seen:
                doubled.append(n)
            seen.add((read.reading, n, part))
    yield from violations("doubled", doubled)
    yield from violations("stored though refused", (n for n, _ in stamps if n >= job.possible))

    owed = {*range(job.acknowledged), *(n for n, _ in stamps)}
    missing = [n for n in owed for part in range(workload.parts) if (n, part) not in stamps]
    if not job.abandoned:
        yield from violations("stuck" if job.ended_at == math.inf else "lost", missing)
    if workload.ordered:
        early = (n for (n, _), stamp in stamps.items() if stamp < stamps.get((n - KEYS, 0), 0))
        yield from violations("misordered", early)
    if name == GATHER:
        results = [result for read in job.reads for result in read.results]
        calls = {result.n % KEYS: result.stamp for result in results}
        apart = (n for n, stamp, _, count in results if count != len(stamps) or stamp != calls[n % KEYS])
        yield from violations("not gathered as one", apart)


def _check_states(reads, counted):
    """Each entry adds one to its key's count, so the results must show every count once."""
    shown = defaultdict(dict)
    for read in reads:
        for result in read.results if read.workload == counted.workload else ():
            shown[result.n % KEYS][read.job, result.n] = result.count
    for key in range(KEYS):
        counts, last = sorted(shown[key].values()), counted.counts.get(key, 0)
        if counts != list(range(1, last + 1)):
            yield Violation(
                "miscounted", counted.workload, f"key {key}: {len(counts)} results, and a count of {last}"
            )


def _check_transfers(attempts, conclusions, audit):
    """Each commit raises its accounts' versions by one, so the last version says how many there were."""
    outcomes = {each.id: each.committed for each in conclusions}
    spent, in_doubt = defaultdict(list), Counter()
    for attempt in attempts:
        for number, version in attempt.versions.items():
            if outcomes.get(attempt.id):
                spent[number].append(version)
            in_doubt[number] += attempt.id not in outcomes
    for number in range(ACCOUNTS):
        versions = [version for each, version, _ in audit.accounts if each == number]
        commits, detail = len(spent[number]), f"account {number} ends at versions {versions}"
        if len(versions) > 1 or len(set(spent[number])) < commits:
            yield Violation("doubled", audit.workload, f"{detail}, or one version was spent twice")
        elif not versions or versions[0] < commits:
            yield Violation("lost", audit.workload, f"{detail} after {commits} commits")
        elif versions[0] > commits + in_doubt[number]:
            yield Violation("stored though refused", audit.workload, f"{detail} after {commits} commits")
    if (total := sum(balance for *_, balance in audit.accounts)) != ACCOUNTS * OPENING_BALANCE:
        yield Violation("unbalanced", audit.workload, f"the accounts hold {total}")


def _timelines(jobs, progress, loads):
    """The moments at which each workload made progress, and each job for as long as it was open."""
    for load, workload in product(loads, WORKLOADS):
        moments = [each.at for each in progress if each.workload == workload and each.at < load.at]
        yield workload, "the workload", [load.began, *moments, load.at]
    for job in jobs:
        if job.ended_at < math.inf:
            moments = [read.at for read in job.reads if read.at < job.ended_at]
            yield job.offered.workload, f"job {job.offered.job}", [job.offered.at, *moments, job.ended_at]


def _longest_calm(start, end, faults):
    """The longest stretch between two moments in which none of the faults was in force."""
    longest = 0
    for began, repaired in sorted((f.began, f.at) for f in faults if f.began < end and f.at > start):
        longest, start = max(longest, began - start), max(start, repaired)
    return max(longest, end - start)


def _memory(samples):
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    roles = samples[0].resident if quarter else ()
    return {role: [median(each.resident[role] for each in part) for part in (early, late)] for role in roles}
