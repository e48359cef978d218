"""Feeds a file to a pipeline and collects the job's results, so that both can resume after a crash.

How much has been fed is committed together with each part of the input, and how long the output file is
together with the removal of the results just written. So a resumed run repeats and skips nothing.
"""

from __future__ import annotations

import asyncio
import hashlib
import logging
import queue
import threading
from collections.abc import AsyncIterator, Sequence

import msgspec

from tuplegrid.files.sink import Sink
from tuplegrid.files.source import Source
from tuplegrid_space.change import Change
from tuplegrid_space.errors import Invalid
from tuplegrid_space.feeder import CHUNK_ENTRIES, Inlet, Input
from tuplegrid_space.keys import Key, Phase, new_id
from tuplegrid_space.messages import Write
from tuplegrid_space.pack import Stored
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.store import Store

log = logging.getLogger("tuplegrid")

_START_OVER = "or add --fresh to discard that run and start over"
_INTERRUPT_SECONDS = 3


class Fed(msgspec.Struct):
    job: str
    source: str = ""
    count: int = 0
    digest: str = ""
    complete: bool = False
    stages: list[str] = []


class Collected(msgspec.Struct):
    sink: str
    count: int = 0
    size: int = 0
    crc: int = 0
    at_rest: bool = False
    """The run ended by itself, so whatever the file has past `size` is not from it."""


def check_source(source: Source, inlet: Inlet) -> int | None:
    """Read a file through, so that a broken line is found before any work starts. Returns its entries."""
    if not source.is_file:
        return None
    with source.locating_errors():
        count = sum(1 for _ in map(inlet.admit, source))
        source.rewind()
    return count


async def last_run(store: Store) -> str | None:
    """The name under which checkpoints were last kept."""
    record = await store.bucket.last("n.run.*.fed")
    return record.key.split(".")[2] if record.data else None


class Transfer:
    def __init__(
        self,
        space: AsyncSpace,
        pipeline: str,
        source: Source | None,
        sink: Sink | None,
        job: str | None = None,
    ):
        self.fed = Fed(job or new_id(), source.name if source else "", complete=not source)
        if sink and job:
            sink.end_line()
        self.collected = Collected(sink.name, size=sink.size if job else 0) if sink else Collected("-")
        self.finished = False
        self._space = space
        self.pipeline = pipeline
        self.source = source
        self._sink = sink
        self._checkpoints: str | None = None
        self._superseded: Fed | None = None
        self._digest = hashlib.blake2b(digest_size=16)
        self._same_input, self._all_fed = asyncio.Event(), asyncio.Event()

    async def resume(self, run: str, stages: list[str], *, fresh: bool) -> bool:
        """Keep checkpoints under this name, and go on from those there if their run is unfinished."""
        self._checkpoints, self.fed.stages = f"n.run.{run}", stages
        bucket = self._space.store.bucket
        if not (stored := (await bucket.last(f"{self._checkpoints}.fed")).data):
            return False
        fed = msgspec.json.decode(stored, type=Fed)
        job = self._space.job(fed.job)
        if fresh:
            await self._save(Fed(job.id))  # first, so that no later run resumes a job that is half removed
            await job.cancel()
            return False
        if (
            fed.complete
            and await job.done()
            and not await anext(self._space.store.scan(Key(Phase.REST, job=job.id)), None)
        ):
            self._superseded = fed
            return False
        if not fed.count:
            await job.cancel()  # it may have barriers
            return False
        if fed.stages != stages:
            raise Invalid(
                f"an unfinished run has been through other stages ({', '.join(fed.stages)});"
                f" restore those to finish it, {_START_OVER}"
            )
        collected = msgspec.json.decode(
            (await bucket.last(f"{self._checkpoints}.collected")).data, type=Collected
        )
        assert self._sink
        if collected.count and collected.sink != self._sink.name:
            raise Invalid(
                f"an unfinished run has written results to {collected.sink};"
                f" give that --output to finish it, {_START_OVER}"
            )
        if collected.size and (
            self._sink.crc_of(collected.size) != collected.crc
            or (collected.at_rest and self._sink.size != collected.size)
        ):
            raise Invalid(
                f"{collected.sink} has changed since an unfinished run wrote results to it; restore it, {_START_OVER}"
            )
        self.fed, self.collected = (
            fed,
            msgspec.structs.replace(collected, sink=self._sink.name, at_rest=False),
        )
        return True

    def _checkpoint(self, progress: Fed | Collected) -> list[Write]:
        key = f"{self._checkpoints}.{type(progress).__name__.lower()}"
        return [Write(key, msgspec.json.encode(progress))] if self._checkpoints else []

    async def _save(self, *progress: Fed | Collected) -> None:
        if notes := [note for each in progress for note in self._checkpoint(each)]:
            await self._space.store.commit(Change(notes=notes))

    async def run(self) -> None:
        await self._save(self.fed, self.collected)
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(self._feed())
                both.create_task(self._collect())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await self._save(msgspec.structs.replace(self.collected, at_rest=True))
        self.finished = True

    async def _feed(self) -> None:
        if self.source:
            feeder = await self._space.feeder(self.pipeline, self.fed.job, text=self.source.is_table)
            feeder.accepted = self.fed.count
            async for chunk in self._not_yet_fed(_chunks(self.source, feeder.inlet)):
                await feeder.feed(chunk, checkpoint=self._note_fed)
            await feeder.seal()
        self._same_input.set()
        self.fed.complete = True
        last = self._superseded
        if last and last.digest == self.fed.digest and (dropped := await self._space.dead.drop(job=last.job)):
            log.info(
                "dropped the last run's %d dead letter(s), since the same input is being run anew", dropped
            )
        await self._save(self.fed)
        self._all_fed.set()

    def _note_fed(self, part: Sequence[Input]) -> list[Write]:
        self.fed.count, self.fed.digest = self.fed.count + len(part), self._hash(part)
        return self._checkpoint(self.fed)

    def _hash(self, part: Sequence[Input]) -> str:
        self._digest.update(b"".join([entry for _, entry in part]))
        return self._digest.hexdigest()

    async def _not_yet_fed(self, chunks: AsyncIterator[list[Input]]) -> AsyncIterator[list[Input]]:
        different = Invalid(
            f"an unfinished run is waiting, and its input ({self.fed.source}) was not this one;"
            f" give that input to finish it, {_START_OVER}"
        )
        to_skip = self.fed.count
        async for chunk in chunks:
            if to_skip:
                skipped, chunk = chunk[:to_skip], chunk[to_skip:]
                to_skip -= len(skipped)
                if self._hash(skipped) != self.fed.digest and not to_skip:
                    raise different
            if chunk and self.fed.complete:
                raise different
            if not to_skip and not self.fed.complete:
                self._same_input.set()
            yield chunk
        if to_skip:
            raise different

    async def _collect(self) -> None:
        if not (sink := self._sink):
            return
        await self._same_input.wait()
        sink.cut_to(self.collected.size)
        job = self._space.job(self.fed.job)
        while batch := await job.next_batch(all_fed=self._all_fed):
            moving = asyncio.create_task(self._move(batch, sink))
            try:
                if not await asyncio.shield(moving):  # another client took one of these results first
                    sink.cut_to(self.collected.size)
                    job = self._space.job(job.id)
            finally:  # an interrupt must not leave results both in the file and in the space
                await asyncio.wait([moving], timeout=_INTERRUPT_SECONDS)
                moving.cancel()

    async def _move(self, batch: list[Stored], sink: Sink) -> bool:
        store = self._space.store
        entries = [entry for stored in batch for entry in await store.entries(stored)]
        crc = await asyncio.to_thread(sink.append, entries, self.collected.crc)
        collected = Collected(sink.name, self.collected.count + len(entries), sink.size, crc)
        if moved := await store.commit_if_current(Change(batch, notes=self._checkpoint(collected))):
            self.collected = collected
        return moved


async def _chunks(source: Source, inlet: Inlet) -> AsyncIterator[list[Input]]:
    if source.is_file:
        with source.locating_errors():
            for chunk in inlet.chunks(source):
                yield chunk
        return
    # A pipe may stall for any time, so a thread reads it, and each chunk is whatever has arrived.
    arrived: queue.Queue[Input | Exception | None] = queue.Queue(CHUNK_ENTRIES)
    loop, waiting = asyncio.get_running_loop(), asyncio.Event()

    def hand_over(item: Input | Exception | None) -> None:
        arrived.put(item)
        if not waiting.is_set() and not loop.is_closed():
            loop.call_soon_threadsafe(waiting.set)

    def read() -> None:
        try:
            with source.locating_errors():
                for entry in source:
                    hand_over(inlet.admit(entry))
            hand_over(None)
        except Exception as error:
            hand_over(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        await waiting.wait()
        waiting.clear()
        items = [arrived.get() for _ in range(arrived.qsize())]
        yield [item for item in items if isinstance(item, tuple)]
        if items and isinstance(items[-1], Exception):
            raise items[-1]
        if items and items[-1] is None:
            return
