"""Writes one job's input into a pipeline, as fast as the first queue's watermarks allow."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from tuplegrid_space.catalog import BARRIER, Queue
from tuplegrid_space.cells import column_key, number_or_truth
from tuplegrid_space.change import Change
from tuplegrid_space.durations import Duration, deadline_of
from tuplegrid_space.entry import Entry, Fields, Schema, encode, fields_of
from tuplegrid_space.errors import Full, Invalid
from tuplegrid_space.filing import Drafts
from tuplegrid_space.gate import Gate
from tuplegrid_space.job import AsyncJob
from tuplegrid_space.keys import State
from tuplegrid_space.messages import Write
from tuplegrid_space.outlet import Outlet, input_kind
from tuplegrid_space.store import Store
from tuplegrid_space.template import canonical, equalities, matches

CHUNK_ENTRIES = 2500
CHUNK_BYTES = 4 * 2**20
_CHUNK_SECONDS = 0.05
_FRESH_SECONDS = 0.1

Input = tuple[Schema | None, msgspec.Raw]


class Inlet:
    """Makes inputs fit the first stage's template."""

    def __init__(self, pipeline: str, queue: Queue, *, text: bool = False) -> None:
        self.pipeline = pipeline
        self.queue = queue
        self.text = text
        self._outlet = Outlet(queue.kinds[0], recast=queue.kinds[0] == input_kind(pipeline))
        self._defaults = equalities(queue.where)

    def admit(self, entry: Any) -> Input:
        schema = self._outlet.schema_of(entry)
        if schema and {schema.kind, *schema.bases}.isdisjoint(self.queue.kinds):
            raise Invalid(f"the first stage takes {self._outlet.kind}, and this entry is a {schema.kind}")
        if self.queue.where and isinstance(entry, dict):
            entry = self._defaults | (self._typed(entry) if self.text else entry)
        encoded = encode(entry)
        if self.queue.where and not matches(self.queue.where, fields_of(encoded)):
            wanted = canonical(self.queue.where).decode()
            raise Invalid(
                f"the first stage would not take this entry, which does not meet its `where`: {wanted}"
            )
        return schema, encoded

    def _typed(self, cells: Fields) -> Fields:
        """The cells that the template tests take its spelling and, if it compares with no text, its types."""
        tested = {column_key(field): field for field in self.queue.where}
        typed = {}
        for column, cell in cells.items():
            field = tested.get(column_key(column))
            if field and b'"' not in canonical(list(self.queue.where[field].values())):
                cell = number_or_truth(cell)
            typed[field or column] = cell
        return typed

    def chunks(self, entries: Entry | Iterable[Any]) -> Iterator[list[Input]]:
        """Cut short by time too, so that a slow source's entries do not wait for those behind them."""
        chunk: list[Input] = []
        size, deadline = 0, time.monotonic() + _CHUNK_SECONDS
        for entry in [entries] if isinstance(entries, dict | Entry) else entries:
            chunk.append(admitted := self.admit(entry))
            size += len(admitted[1])
            if len(chunk) == CHUNK_ENTRIES or size >= CHUNK_BYTES or time.monotonic() > deadline:
                yield chunk
                chunk, size, deadline = [], 0, time.monotonic() + _CHUNK_SECONDS
        if chunk:
            yield chunk

    def drafts(self, inputs: Sequence[Input], job: str) -> list[Drafts]:
        return [
            Drafts(
                schema or Schema(self._outlet.kind), [raw for _, raw in run], job, text=self.text, onward=True
            )
            for schema, run in groupby(inputs, lambda each: each[0])
        ]


class Feeder:
    def __init__(self, store: Store, gate: Gate, inlet: Inlet, job: str) -> None:
        self.inlet = inlet
        self.job = job
        self.accepted = 0
        self._store = store
        self._gate = gate
        self.barriers = [
            Drafts(Schema(stage + BARRIER), [encode({})], job)
            for stage in store.catalog.gathers(inlet.pipeline)
        ]
        """One for each gather stage. They are written before the job's first entry."""

    async def _begin(self) -> None:
        if self.barriers and not self.accepted:
            filed = await self._store.file(self.barriers)
            unsealed = [put._replace(key=put.key._replace(state=State.UNSEALED)) for put in filed]
            await self._store.commit(Change(puts=unsealed))

    async def seal(self) -> None:
        """All of the job has been fed."""
        if self.barriers:
            await self._begin()
            await AsyncJob(self._store, self.job).seal()

    async def feed(
        self,
        inputs: Sequence[Input],
        timeout: Duration | None = None,
        checkpoint: Callable[[Sequence[Input]], list[Write]] | None = None,
    ) -> None:
        """`checkpoint` is given each part in turn, and returns notes to commit together with it."""
        while inputs:
            count = int(min(len(inputs), await self._room(timeout)))
            part, inputs = inputs[:count], inputs[count:]
            await self._begin()
            notes = checkpoint(part) if checkpoint else []
            await self._store.commit(Change(drafts=self.inlet.drafts(part, self.job), notes=notes))
            self.accepted += count

    async def feed_stream(self, entries: AsyncIterable[Any], timeout: Duration | None) -> None:
        """Each commit takes whatever arrived during the one before."""
        arrived: asyncio.Queue[Input | None] = asyncio.Queue(CHUNK_ENTRIES)

        async def read() -> None:
            try:
                async for entry in entries:
                    await arrived.put(self.inlet.admit(entry))
            finally:
                if not reading.cancelling():
                    await arrived.put(None)

        reading = asyncio.create_task(read())
        try:
            while first := await arrived.get():
                chunk = [first, *(arrived.get_nowait() for _ in range(arrived.qsize()))]
                await self.feed([each for each in chunk if each], timeout)
                if not chunk[-1]:
                    break
            await reading
        finally:
            reading.cancel()

    async def _room(self, timeout: Duration | None) -> float:
        gate, queues = self._gate, [self.inlet.queue.id]
        deadline = deadline_of(timeout)
        if self._store.now() - gate.census.at < _FRESH_SECONDS and (room := gate.room(queues)):
            return room
        while True:
            await gate.refresh()
            if room := gate.room(queues):
                return room
            if time.monotonic() >= deadline:
                raise Full(
                    f"the first queue is held at its high watermark, with {gate.census.depth(queues[0]):,} entries,"
                    f" after a timeout of {timeout}; {self.accepted:,} of this job's entries were accepted"
                )
            await asyncio.sleep(min(gate.recheck_after, deadline - time.monotonic()))
