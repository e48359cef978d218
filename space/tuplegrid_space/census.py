"""Receipts, and the picture of the whole space that their sum gives.

Each commit rewrites its client's receipt, which counts the entries that the client has moved into and
out of each cell. Receipts of clients that are gone are folded into one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import msgspec

from tuplegrid_space.bucket import Bucket
from tuplegrid_space.keys import Key, Phase
from tuplegrid_space.messages import Record

FOLDED = "r.folded"
LEASE = 10.0
"""How long a silent client keeps what it holds."""

Tallies = dict[str, dict[str, float]]
"""Running totals, by stage id and then by name."""


class Report(msgspec.Struct, omit_defaults=True):
    """What one replica of a stage is doing."""

    stage: str
    replica: str
    slots: int
    busy: int = 0
    busy_since: float = 0
    """When its oldest unfinished entry started."""
    held_back: bool = False
    draining: bool = False


class Receipt(msgspec.Struct, omit_defaults=True):
    commit: int = 0
    alive_until: float = 0
    counts: dict[str, int] = {}
    tallies: Tallies = {}
    holds: list[str] = []
    report: Report | None = None
    missed_at: float = 0

    def add(self, counts: Mapping[str, int], tallies: Tallies) -> None:
        for cell, change in counts.items():
            if total := self.counts.pop(cell, 0) + change:
                self.counts[cell] = total
        add_tallies(self.tallies, tallies)

    def copy(self) -> Receipt:
        tallies = {stage: dict(named) for stage, named in self.tallies.items()}
        return msgspec.structs.replace(self, counts=dict(self.counts), tallies=tallies)


def add_tallies(into: Tallies, more: Tallies) -> None:
    for stage, named in more.items():
        totals = into.setdefault(stage, {})
        for name, amount in named.items():
            totals[name] = totals.get(name, 0) + amount


_decode = msgspec.json.Decoder(Receipt).decode


def read_receipt(record: Record) -> Receipt:
    try:
        return _decode(record.data)
    except msgspec.DecodeError:  # a marker, or not ours
        return Receipt()


@dataclass
class Census:
    at: float
    receipts: dict[str, Receipt]
    """By client."""

    @cached_property
    def _total(self) -> Receipt:
        total = Receipt()
        for receipt in self.receipts.values():
            total.add(receipt.counts, receipt.tallies)
        return total

    @cached_property
    def cells(self) -> dict[Key, int]:
        """Each cell that has entries, as a filter, with their number."""
        counts = self._total.counts.items()
        return {Key.of_cell(cell): count for cell, count in counts if count > 0 and cell.count(".") == 5}

    @cached_property
    def _queues(self) -> dict[str, Counter[str]]:
        queues: dict[str, Counter[str]] = defaultdict(Counter)
        for cell, count in self.cells.items():
            for queue in cell.queues if cell.phase == Phase.WORK else ():
                queues[queue][cell.state] += count
        return queues

    def states(self, queue: str) -> Counter[str]:
        return self._queues[queue]

    def depth(self, queue: str) -> int:
        """Waiting plus running."""
        return self.states(queue).total()

    @property
    def tallies(self) -> Tallies:
        return self._total.tallies

    def _alive(self) -> Iterator[Receipt]:
        return (receipt for receipt in self.receipts.values() if receipt.alive_until > self.at)

    def reports(self, stage: str) -> list[Report]:
        return [
            receipt.report for receipt in self._alive() if receipt.report and receipt.report.stage == stage
        ]

    def missed_at(self, stages: Container[str]) -> float:
        """When a replica that is still alive may last have lost work on its way."""
        return max((r.missed_at for r in self._alive() if r.report and r.report.stage in stages), default=0)

    @cached_property
    def holds(self) -> dict[str, float]:
        """Each holder that is alive, and until when unless it is heard from."""
        return {holder: receipt.alive_until for receipt in self._alive() for holder in receipt.holds}


async def take_census(bucket: Bucket, *, exact: bool = False) -> Census:
    """With `exact`, it includes every commit that finished before the call, even on a cluster."""
    at = bucket.now()
    newest = (await bucket.last("r.*")).seq if exact and bucket.link.clustered else 0
    while True:
        records = await bucket.snapshot("r.*")
        if _reaches(records, newest):
            return Census(at, {r.key.removeprefix("r."): read_receipt(r) for r in records if r.data})


def _reaches(records: Iterable[Record], seq: int) -> bool:
    return max((record.seq for record in records), default=0) >= seq
