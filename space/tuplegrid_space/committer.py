"""The one way in which the space changes: an atomic batch that ends with this client's receipt.

A client has one batch in flight, and everything that becomes ready meanwhile shares the next one.
The receipt is sequence-checked, so after a lost reply it tells whether the batch was stored.
"""

from __future__ import annotations

import asyncio
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from tuplegrid_space.bucket import BATCH_MESSAGES, Bucket
from tuplegrid_space.census import FOLDED, LEASE, Receipt, Report, Tallies, read_receipt
from tuplegrid_space.errors import Conflict, OutcomeUnknown, TuplegridError, Unavailable
from tuplegrid_space.keys import new_id
from tuplegrid_space.link import NoReply, Refused
from tuplegrid_space.messages import Write
from tuplegrid_space.tasks import wait_for, when_there_is_room

BATCH_BYTES = 8 * 2**20
_HEARTBEAT = LEASE / 5
_MOST_CELLS = 200


@dataclass
class _Member:
    writes: list[Write]
    counts: Mapping[str, int]
    tallies: Tallies
    if_abandoned: Callable[[], object] | None
    done: asyncio.Future[int] = field(default_factory=asyncio.Future)
    sent: bool = False


class Committer:
    def __init__(self, bucket: Bucket, client: str | None = None) -> None:
        self.client = client or new_id()
        self.holds: set[str] = set()
        """The holders whose locks this client keeps alive."""
        self.reporter: Callable[[], Report] | None = None
        self._bucket = bucket
        self._key = f"r.{self.client}"
        self._receipt = Receipt()
        self._seq = 0
        self._commits = 0
        self._missed_at = 0.0
        self._waiting: deque[_Member] = deque()
        self._wanted = asyncio.Event()
        self._turn = asyncio.Lock()

    async def commit(
        self,
        writes: list[Write],
        counts: Mapping[str, int],
        tallies: Tallies,
        if_abandoned: Callable[[], object] | None = None,
    ) -> int:
        """Returns the sequence number of the first write.

        `if_abandoned` is called if the commit succeeds after its caller has stopped waiting. A client
        that waits for a lost server for ever, as a worker does, also waits for room in a full one.
        """

        def attempt() -> Awaitable[int]:
            return self._join_batch(_Member(writes, counts, tallies, if_abandoned))

        return await (when_there_is_room(attempt) if self._bucket.link.patience == math.inf else attempt())

    async def _join_batch(self, member: _Member) -> int:
        self._waiting.append(member)
        self._wanted.set()
        link = self._bucket.link
        try:
            async with asyncio.timeout(None if link.patience == math.inf else link.patience):
                return await member.done
        except TimeoutError:
            if member.sent:
                raise OutcomeUnknown(
                    f"lost {link.address} during a commit, which may have happened"
                ) from None
            raise Unavailable(f"cannot reach the space at {link.address}; nothing was changed") from None
        except asyncio.CancelledError:
            if member.if_abandoned and not member.done.cancelled() and not member.done.exception():
                member.if_abandoned()
            raise

    @property
    def silent_for(self) -> float:
        """Seconds since this client's receipt was last stored."""
        return self._bucket.now() - (self._receipt.alive_until - LEASE)

    @property
    def missed_at(self) -> float:
        """When work that was sent to this client may last have been lost or held up."""
        return max(self._missed_at, self._bucket.now() - self._bucket.link.steady_for)

    def note_missed_work(self) -> None:
        self._missed_at = self._bucket.now()
        self.announce()

    def announce(self) -> None:
        """Store the receipt soon, because the holds or the report have changed."""
        self._wanted.set()

    async def run(self) -> None:
        while True:
            if not await wait_for(self._wanted, _HEARTBEAT) and not (self.holds or self.reporter):
                continue
            async with self._turn:
                self._wanted.clear()
                group = self._next_group()
                try:
                    await self._store(group)
                    if len(self._receipt.counts) > _MOST_CELLS:
                        await self._fold_own(keep=True)
                except TuplegridError as error:
                    _fail(group, error)

    def _next_group(self) -> list[_Member]:
        group: list[_Member] = []
        keys: set[str] = set()
        size = 0
        while self._waiting:
            writes = self._waiting[0].writes
            size += sum(len(write.data) for write in writes)
            fits = len(keys) + len(writes) < BATCH_MESSAGES and size <= BATCH_BYTES
            if group and not (fits and keys.isdisjoint(write.key for write in writes)):
                self._wanted.set()
                break
            keys.update(write.key for write in writes)
            group.append(self._waiting.popleft())
        return group

    async def _store(self, group: list[_Member]) -> None:
        heartbeat, pause = not group, 0.001
        while (group := [member for member in group if not member.done.done()]) or heartbeat:
            if not self._seq:
                await self._enrol()
                continue
            receipt = self._next_receipt(group)
            writes = [write for member in group for write in member.writes]
            for member in group:
                member.sent = True
            try:
                first = await self._bucket.write([*writes, self._write_of(receipt)])
            except NoReply:
                first = await self._was_stored(receipt) - len(writes)
            except Refused as error:
                error.raise_if_full()
                first = 0
                if self._bucket.link.clustered:  # a deposed leader may refuse what the new one stores
                    first = await self._was_stored(receipt, refused=True) - len(writes)
                if first <= 0:
                    await self._explain(error, group)
            if first > 0:
                self._receipt, self._seq = receipt, first + len(writes)
                _succeed(group, first)
                return
            for member in group:
                member.sent = False
            if any(not member.done.done() for member in group) or heartbeat:
                await asyncio.sleep(random.uniform(0, pause))
                pause = min(pause * 2, 0.25)

    async def _enrol(self) -> None:
        """No batch may expect a missing receipt. A copy that a frozen server had held back would pass that check
        again once this client had gone, and be stored twice.
        """
        self._receipt = Receipt(alive_until=self._bucket.now() + LEASE)
        self._seq = await self._bucket.write_checked([self._write_of(self._receipt)], math.inf)
        if not self._seq:
            await self._catch_up()

    def _next_receipt(self, group: list[_Member]) -> Receipt:
        receipt = self._receipt.copy()
        for member in group:
            receipt.add(member.counts, member.tallies)
        self._commits += 1
        receipt.commit = self._commits
        receipt.alive_until = self._bucket.now() + LEASE
        receipt.missed_at = self.missed_at
        receipt.holds = sorted(self.holds)
        receipt.report = self.reporter() if self.reporter else None
        return receipt

    def _write_of(self, receipt: Receipt) -> Write:
        return Write(self._key, msgspec.json.encode(receipt), self._seq)

    async def _was_stored(self, receipt: Receipt, *, refused: bool = False) -> int:
        """The sequence number of the receipt if its batch was stored, or else 0.

        Only rewriting the old receipt proves that it was not: a late batch then fails its own check.
        """
        folded = False

        async def fence() -> int:
            nonlocal folded
            try:
                self._seq = await self._bucket.write([self._write_of(self._receipt)])
                return 0
            except Refused:
                record = await self._bucket.last(self._key)
            if record.data and read_receipt(record).commit == receipt.commit:
                return record.seq
            if record.seq > self._seq or (self._seq and not record.seq):
                self._receipt, self._seq, folded = read_receipt(record), record.seq, folded or not record.data
            raise NoReply("the batch may still be on its way")

        seq = await self._bucket.link.persist(fence, patience=math.inf)
        if folded and not (seq or refused):
            raise OutcomeUnknown("this client was away for too long to learn whether its commit happened")
        return seq

    async def _catch_up(self) -> None:
        """Somebody may have folded this client's receipt, taking it for dead."""
        record = await self._bucket.last(self._key)
        self._receipt, self._seq = read_receipt(record), record.seq

    async def _explain(self, error: Refused, group: list[_Member]) -> None:
        """The server does not say which check failed, so look, and fail only the members that lost."""
        error.raise_if_final()
        if error.is_check:
            await asyncio.gather(self._catch_up(), *map(self._recheck, group))

    async def _recheck(self, member: _Member) -> None:
        checked = [write for write in member.writes if write.expect is not None]
        records = await asyncio.gather(*(self._bucket.last(write.key) for write in checked))
        for write, record in zip(checked, records, strict=True):
            if record.seq != write.expect:
                _fail([member], Conflict("another client changed an entry first; nothing was changed"))

    async def fold(self, client: str, *, keep: bool = False, silent_since: float = math.inf) -> None:
        """Move a client's counts to the common receipt. Unless `keep`, that also ends all its holds."""
        for attempt in range(20):
            own, common = await asyncio.gather(self._bucket.last(f"r.{client}"), self._bucket.last(FOLDED))
            receipt, total = read_receipt(own), read_receipt(common)
            if not own.data or receipt.alive_until >= silent_since:
                return
            total.add(receipt.counts, receipt.tallies)
            emptied = msgspec.json.encode(msgspec.structs.replace(receipt, counts={}, tallies={}))
            writes = [
                Write(own.key, emptied if keep else b"", own.seq),
                Write(FOLDED, msgspec.json.encode(total), common.seq),
            ]
            try:
                first = await self._bucket.write(writes)
            except (NoReply, Refused):
                await asyncio.sleep(random.uniform(0, 0.005 * attempt))
            else:
                if not keep:
                    await self._bucket.purge(own.key, first, wait=True)
                return

    async def _fold_own(self, *, keep: bool) -> None:
        await self.fold(self.client, keep=keep)
        await self._catch_up()

    async def settled(self) -> None:
        """Wait for the batch in flight."""
        async with self._turn:
            pass

    async def retire(self) -> None:
        self.holds.clear()
        self.reporter = None
        async with self._turn:
            if self._seq:
                await self.fold(self.client)
                self._receipt, self._seq = Receipt(), 0


def _succeed(group: list[_Member], seq: int) -> None:
    for member in group:
        if not member.done.done():
            member.done.set_result(seq)
        elif member.if_abandoned:
            member.if_abandoned()
        seq += len(member.writes)


def _fail(group: list[_Member], error: Exception) -> None:
    for member in group:
        if not member.done.done():
            member.done.set_exception(error)
