"""One client's handle on a space: the catalog, commits of any size, and reading packs back."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from tuplegrid_space import blobs, limits, manifest
from tuplegrid_space.address import Address
from tuplegrid_space.bucket import CATALOG, Bucket
from tuplegrid_space.capacity import Capacity
from tuplegrid_space.catalog import FORMAT, HALF_RESTORED, Catalog
from tuplegrid_space.census import Census, take_census
from tuplegrid_space.change import Change, to_counts, to_writes
from tuplegrid_space.committer import Committer
from tuplegrid_space.errors import Conflict, Full, TooLarge, TuplegridError, Unavailable
from tuplegrid_space.filing import Drafts, file_drafts, freed, shared, whole
from tuplegrid_space.fitting import fit
from tuplegrid_space.foreign import set_aside
from tuplegrid_space.keys import Key, State
from tuplegrid_space.link import Link, NoReply
from tuplegrid_space.messages import Record, Write
from tuplegrid_space.pack import Put, Stored, parse
from tuplegrid_space.tasks import wait_for

log = logging.getLogger("tuplegrid")

PATIENCE = 30.0
_DOWNLOADS_AT_ONCE = 8


class Store:
    def __init__(
        self,
        space: str,
        url: str | None,
        *,
        create: bool = True,
        transient: bool = False,
        patience: float = PATIENCE,
        client: str | None = None,
    ) -> None:
        self.is_open = False
        self.bucket = Bucket(Link(Address.parse(url), patience), space)
        self.committer = Committer(self.bucket, client)
        self.catalog = Catalog()
        self.now = self.bucket.now
        self.sent: Counter[str] = Counter()
        """How many new entries this client has written to each queue."""
        self.swept: tuple[str, ...] = ()
        """Key prefixes whose markers this client erases in bulk, and so not one by one."""
        self.awaited_jobs = 0
        self.removing_results: WeakValueDictionary[str, asyncio.Task[None]] = WeakValueDictionary()
        """By job."""
        self.endings: set[Callable[[], Awaitable[None]]] = set()
        """Each removes something that is of use only to this client, and is called if that closes first."""
        self.capacity = Capacity(self.bucket)
        self._create, self._transient = create, transient
        self._closed = False
        self._opening_or_closing = asyncio.Lock()
        self._catalog_seq = 0
        self._releasing_reads = asyncio.Lock()
        self._downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._services = AsyncExitStack()
        self._chores: set[asyncio.Task[Any]] = set()

    async def open(self) -> Store:
        """Connect, unless that has been done. Whatever may be a store's first use begins with this."""
        if not self.is_open:
            async with self._opening_or_closing:
                if self._closed:
                    raise Unavailable("this connection to the space has been closed")
                if not self.is_open:
                    await self._connect()
                    self.is_open = True
        return self

    async def _connect(self) -> None:
        await self.bucket.link.open()
        try:
            self._services.push_async_callback(self.bucket.link.close)
            await self.bucket.open(create=self._create, transient=self._transient)
            await self._services.enter_async_context(self.bucket.following_the_leader())
            outdated = await self._services.enter_async_context(self.bucket.changes([CATALOG]))
            await self.refresh()
            if self._create and not self._catalog_seq:
                await self.update_catalog(lambda catalog: catalog)
        except BaseException:
            await self._services.aclose()
            raise
        for service in (self.committer.run(), self._stay_current(outdated)):
            self._services.callback(asyncio.create_task(service).cancel)

    async def close(self) -> None:
        async with self._opening_or_closing:
            try:
                if self.is_open:
                    await self._retire()
            finally:
                self.is_open, self._closed = False, True
                for chore in self._chores:
                    chore.cancel()
                await self._services.aclose()

    async def _retire(self) -> None:
        with suppress(TimeoutError, TuplegridError):
            async with asyncio.timeout(2):  # past that, upkeep does the rest
                await self.committer.settled()  # a take that was given up on may yet have to be put back
                await asyncio.gather(*(end() for end in self.endings))
                while self._chores:
                    await asyncio.wait(self._chores)
                if self.bucket.link.connected:
                    await self.committer.retire()

    def in_background(self, chore: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        async def quietly() -> None:
            try:
                await chore
            except TuplegridError as error:
                log.warning("%s", error)

        task = asyncio.create_task(quietly())
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    async def _stay_current(self, outdated: asyncio.Event) -> None:
        """Read the server's clock and the catalog every minute, and soon after a change or any trouble."""
        while True:
            for _ in range(60):
                if await wait_for(outdated, 1) or self.bucket.link.steady_for < 2:
                    break
            outdated.clear()
            with suppress(Unavailable):
                await self.bucket.info()
                await self.refresh()

    async def refresh(self) -> bool:
        """Read the catalog, and say whether it had changed."""
        return self.adopt_catalog(await self.bucket.last(CATALOG))

    def adopt_catalog(self, record: Record) -> bool:
        if record.seq <= self._catalog_seq:
            return False
        try:
            stored_format = msgspec.json.decode(record.data, type=dict).get("format")
            if stored_format == HALF_RESTORED:
                raise Unavailable(f"the space {self.bucket.space!r} is half-restored; restore it again")
            if stored_format != FORMAT:
                raise Unavailable(
                    f"the space {self.bucket.space!r} is in format {stored_format}, and this tuplegrid reads"
                    f" format {FORMAT}: upgrade it. Nothing was changed"
                )
            self.catalog, self._catalog_seq = msgspec.json.decode(record.data, type=Catalog), record.seq
        except msgspec.DecodeError as error:
            raise Unavailable(f"the catalog of the space {self.bucket.space!r} is damaged: {error}") from None
        return True

    async def update_catalog(self, edit: Callable[[Catalog], Catalog]) -> None:
        async def attempt() -> None:
            await self.refresh()
            edited = msgspec.json.encode(edit(self.catalog))
            if self._catalog_seq and msgspec.json.decode(edited, type=Catalog) == self.catalog:
                return
            limits.CATALOG_SIZE.check(len(edited))
            if not await self.bucket.write_checked([Write(CATALOG, edited, self._catalog_seq)]):
                raise NoReply("its catalog keeps changing")
            await self.refresh()

        await self.bucket.link.persist(attempt)

    async def census(self, *, exact: bool = False) -> Census:
        return await take_census(self.bucket, exact=exact)

    async def commit(self, change: Change, if_abandoned: Callable[[], object] | None = None) -> list[Stored]:
        """Make the change, or raise Conflict or Full. Returns its puts and then its drafts, as stored."""
        if change.reads:
            return await self._commit_with_reads(change, if_abandoned)
        drafted = await self.file(change.drafts) if change.drafts else []
        change = Change(change.takes, change.puts + drafted, [], list(change.notes), change.tallies)
        new = [put for put in change.puts if put.new]
        await self.capacity.admit(change)
        given_notes = len(change.notes)
        try:
            writes = await fit(self.bucket, change)
            first = await self.committer.commit(writes, to_counts(change), change.tallies, if_abandoned)
        except (Conflict, TooLarge):
            await self.drop_blobs(change.notes[given_notes:])
            await asyncio.gather(*map(self.confirm, change.takes))
            raise
        for put in new:
            for queue in put.key.queues:
                self.sent[queue] += len(put.pack.numbers)
        await self._erase_markers(writes, first)
        stored = [Stored(put.key, put.pack, seq) for seq, put in enumerate(change.puts, first)]
        if stored and stored[-1].key.state == State.MANIFEST:
            with suppress(Unavailable, Full):  # it has happened; whoever reads next writes out the rest
                await self.expand(stored.pop())
        return stored

    async def _commit_with_reads(
        self, change: Change, if_abandoned: Callable[[], object] | None
    ) -> list[Stored]:
        async with self._releasing_reads:  # at once, they would mostly conflict with each other
            while True:
                resolved = await self._with_reads_released(change)
                try:
                    return await self.commit(resolved, if_abandoned)
                except Conflict:  # if only other readers came or went, look again
                    still_current = {stored.key for stored in await self.current(change.takes)}
                    if len(still_current) < len(change.takes) or change.notes:
                        raise

    async def _with_reads_released(self, change: Change) -> Change:
        leaving: dict[Key, set[str]] = defaultdict(set)
        for key, holder in change.reads:
            leaving[key].add(holder)
        resolved = Change()
        resolved.extend(msgspec.structs.replace(change, reads=[]))
        for holders, stored in zip(
            leaving.values(), await asyncio.gather(*map(self.get, leaving)), strict=True
        ):
            if not stored or not holders <= set(stored.pack.readers):
                raise Conflict("an entry that was read has been taken; nothing was changed")
            staying = [reader for reader in stored.pack.readers if reader not in holders]
            resolved.extend(Change([stored], [shared(whole(stored), staying, self.now())]))
        return resolved

    async def release(self, packs: Iterable[Stored], reads: Iterable[tuple[Key, str]] = ()) -> None:
        """Give packs back, each by itself, so that one which is already lost does not keep the others."""
        movable = (stored for stored in packs if stored.key.state != State.FIXED)
        changes = [Change([stored], [freed(whole(stored), self.now())]) for stored in movable]
        await asyncio.gather(*map(self.commit_if_current, changes + [Change(reads=[read]) for read in reads]))

    async def commit_if_current(self, change: Change) -> bool:
        with suppress(Conflict):
            await self.commit(change)
            return True
        return False

    async def file(self, drafts: list[Drafts]) -> list[Put]:
        limits.COMMIT_ENTRIES.check(sum(len(each.entries) for each in drafts))
        limits.COMMIT_SIZE.check(sum(sum(map(len, each.entries)) for each in drafts))
        for schema in {each.schema for each in drafts}:
            if not self.catalog.knows(schema):
                await self.update_catalog(lambda catalog, schema=schema: catalog.learn(schema))  # type: ignore[misc]
        if sum(len(each.entries) for each in drafts) > 20_000:  # seconds of work must not stop the heartbeat
            return await asyncio.to_thread(file_drafts, self.catalog, drafts, self.now())
        return file_drafts(self.catalog, drafts, self.now())

    async def drop_blobs(self, unused: Iterable[Write]) -> None:
        """Each is given by the write that would have kept it. One that has been kept after all stays."""
        await asyncio.gather(
            *(self.commit_if_current(Change(notes=[keep._replace(data=b"")])) for keep in unused)
        )

    async def expand(self, pending: Stored) -> None:
        """Write out a manifest, together with whoever else is doing so."""
        current: Stored | None = pending
        while current and current.pack.blob:
            try:
                step = await blobs.read_chunk(self.bucket, current.pack.blob, manifest.next_step(current))
                rest = manifest.after_step(current, self.now())
                change = Change([current], rest + manifest.decode_step(step))
                writes = to_writes(change)
                first = await self.committer.commit(writes, to_counts(change), {})
            except Conflict:
                current = await self.get(current.key)
            else:
                await self._erase_markers(writes, first)
                current = Stored(rest[0].key, rest[0].pack, first) if rest else None

    async def _erase_markers(self, writes: list[Write], first: int) -> None:
        for seq, write in enumerate(writes, first):
            if not write.data and not write.key.startswith(self.swept):
                await self.erase(write.key, seq)

    async def erase(self, key: str, marker: int, *, wait: bool = False) -> None:
        """A blob's chunks go with its ref."""
        pattern = key.removesuffix("ref") + "*" if key.startswith("b.") else key
        await self.bucket.purge(pattern, marker, wait=wait)

    async def unpack(self, record: Record) -> Stored | None:
        """The pack in a message. A damaged one is set aside."""
        if not record.data:
            return None
        try:
            return parse(*record)
        except ValueError:
            await set_aside(self.bucket, record)
            return None

    async def get(self, key: Key) -> Stored | None:
        return await self.unpack(await self.bucket.last(str(key)))

    async def confirm(self, stored: Stored) -> bool:
        """Whether a pack is still current. A server crash can leave a replaced one behind, which this erases."""
        latest = await self.bucket.last(str(stored.key))
        if latest.seq > stored.seq:
            await self.bucket.purge(latest.key, latest.seq - bool(latest.data))
        # An older answer is a deposed leader's, and proves nothing.
        return latest.seq == stored.seq or (0 < latest.seq < stored.seq and self.bucket.link.clustered)

    async def scan(self, pattern: Key | str, after: int = 0, page: int = 1000) -> AsyncIterator[list[Stored]]:
        """Matching packs, a page at a time, up to the end of the stream. Some may have just been replaced."""
        while records := await self.bucket.page(str(pattern), after, page):
            after = records[-1].seq
            if packs := [stored for record in records if (stored := await self.unpack(record))]:
                yield packs

    async def current(self, packs: Iterable[Stored]) -> list[Stored]:
        packs = list(packs)
        confirmed = await asyncio.gather(*map(self.confirm, packs))
        return [stored for stored, is_current in zip(packs, confirmed, strict=True) if is_current]

    async def entries(self, stored: Stored) -> list[msgspec.Raw]:
        if stored.pack.blob:
            async with self._downloads:
                return [msgspec.Raw(await blobs.download(self.bucket, stored.pack.blob))]
        return stored.pack.entries
