"""Turns what happened to a task's entries into the one change that records it. It does no I/O."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import msgspec

from tuplegrid_space import filing, members, tallies
from tuplegrid_space.change import Change
from tuplegrid_space.entry import Schema
from tuplegrid_space.filing import split
from tuplegrid_space.keys import NONE, State
from tuplegrid_space.pack import Failure, Put, Stored
from tuplegrid_space.tallies import Outcome
from tuplegrid_worker.plan import Assignment
from tuplegrid_worker.protocol import Detail, Fate, Line
from tuplegrid_worker.retry import next_delay
from tuplegrid_worker.state import StatesInHand

STRIKES_FOR_TRIAL = 2
"""An entry that was present at this many deaths runs alone from then on."""

decode_change = msgspec.json.Decoder(Change).decode


class Settlement:
    """The packs' entries are numbered straight through, and each call covers the next `step` of them."""

    def __init__(
        self, assignment: Assignment, packs: Sequence[Stored], step: int, now: float, states: StatesInHand
    ) -> None:
        self.change = Change(list(packs))
        self.handled = 0
        self.outputs = 0
        self.failures: list[str] = []
        self._assignment = assignment
        self._packs = packs
        self._size = sum(stored.size for stored in packs)
        self._step = step
        self._now = now
        self._states = states
        self._job = packs[0].key.job
        self._tally: dict[str, float] = defaultdict(int)
        self.change.tallies[assignment.id] = self._tally

    def _within(self, start: int, end: int) -> Iterator[tuple[Stored, range]]:
        for stored in self._packs:
            if positions := range(max(start, 0), min(end, stored.size)):
                yield stored, positions
            start, end = start - stored.size, end - stored.size

    def record(self, lines: Sequence[Line], clock_offset: float) -> None:
        """The first line only gives the time at which the first of these calls began."""
        if lines and lines[-1].fate == Fate.NOT_STARTED:
            lines = lines[:-1]
        plain: list[msgspec.Raw] = []
        for call, line in enumerate(lines[1:]):
            if line.detail is None:
                plain += line.outputs
            elif line.detail.fate == Fate.DONE:
                plain += self._succeeded(call * self._step, line.outputs, line.detail)
            else:
                self._failed(call * self._step, line.detail)
        if plain:
            self._write(None, plain)
        if len(lines) > 1:
            self.handled = min((len(lines) - 1) * self._step, self._size)
            self._tally[Outcome.DONE] += self.handled
            self._tally[tallies.WRITTEN] = self.outputs
            self._time(lines, clock_offset)

    def _write(self, schema: Schema | None, outputs: list[msgspec.Raw]) -> None:
        self.outputs += len(outputs)
        self.change.drafts += self._assignment.outlet.drafts(schema, outputs, self._job)

    def _succeeded(self, start: int, outputs: list[msgspec.Raw], detail: Detail) -> list[msgspec.Raw]:
        for stored, _ in (
            self._within(start, start + 1) if detail.state or self._assignment.stage.gather else ()
        ):
            if detail.state:
                self.change.extend(self._states.change(stored, detail.state, self._now))
            elif members.is_barrier(stored.key):
                self.change.puts.append(members.moved(stored, State.SPENT))
        for name, amount in detail.tallies.items():
            self._tally[name] += amount
        if detail.change:
            through_context = decode_change(detail.change)
            for drafts in through_context.drafts:
                if drafts.job == NONE:
                    drafts.job, drafts.aside = self._job, True
            self.change.extend(through_context)
        plain = []
        for schema, run in groupby(zip(detail.schemas, outputs, strict=True), lambda pair: pair[0]):
            if schema:
                self._write(schema, [output for _, output in run])
            else:
                plain += [output for _, output in run]
        return plain

    def _failed(self, start: int, detail: Detail) -> None:
        failure = Failure(self._assignment.id, detail.error, detail.traceback, self._now)
        entries = [
            put for stored, span in self._within(start, start + self._step) for put in split(stored, span, 1)
        ]
        self._tally[Outcome.DONE] -= len(entries)
        for key, pack, _ in entries:
            if detail.fate == Fate.DEFERRED:
                self._tally[Outcome.DEFERRED] += 1
                pack = pack.but(due=self._now + detail.after)
            elif detail.fate == Fate.SUSPECT:
                pack = pack.but(strikes=pack.strikes + 1)
            elif len(entries) > 1:  # to find which of a batch is at fault, each is tried alone
                pack = pack.but(failure=msgspec.structs.replace(failure, traceback=""))
            else:
                self._blame(Put(key, pack), detail.fate, failure)
                continue
            self.change.puts.append(filing.freed(Put(key, pack), self._now))

    def _blame(self, put: Put, fate: Fate, failure: Failure) -> None:
        policy = self._assignment.stage.retry
        pack = put.pack.but(attempts=put.pack.attempts + 1, failure=failure)
        if fate == Fate.CRASHED:
            pack.strikes = STRIKES_FOR_TRIAL
        delay = None if fate == Fate.REJECTED else next_delay(policy, pack.attempts)
        if delay is None:
            self._tally[Outcome.DEAD] += 1
            self.change.puts.append(filing.dead(Put(put.key, pack), failure))
            self.failures.append(f"entry {pack.entry_id(0)} is a dead letter: {failure.error}")
        else:
            self._tally[Outcome.FAILED] += 1
            self.change.puts.append(filing.freed(Put(put.key, pack.but(due=self._now + delay)), self._now))
            self.failures.append(
                f"attempt {pack.attempts} of {policy.attempts} failed, next in {delay:.1f} s: {failure.error}"
            )

    def _time(self, lines: Sequence[Line], clock_offset: float) -> None:
        calls = Counter([bisect_left(tallies.BUCKETS, end.at - start.at) for start, end in pairwise(lines)])
        self._tally.update({tallies.bucket(tallies.HANDLER, index): count for index, count in calls.items()})
        self._tally[tallies.seconds(tallies.HANDLER)] = lines[-1].at - lines[0].at
        for stored, positions in self._within(0, self.handled):
            waited = max(lines[0].at + clock_offset - max(stored.pack.written, stored.pack.due), 0)
            self._tally[tallies.bucket(tallies.WAIT, bisect_left(tallies.BUCKETS, waited))] += len(positions)
            self._tally[tallies.seconds(tallies.WAIT)] += waited * len(positions)

    def hold_running(self, holder: str) -> None:
        for stored, positions in self._within(self.handled, self.handled + self._step):
            self.change.puts.append(filing.held(filing.part_of(stored, positions), holder))

    def release_rest(self, *, running: bool, spread: bool) -> None:
        """With `spread`, in the smallest parts, since each of them may be as slow as the one before."""
        for stored, positions in self._within(self.handled + running * self._step, self._size):
            parts = split(stored, positions, self._step if spread else len(positions))
            self.change.puts += [filing.freed(put, self._now) for put in parts]
