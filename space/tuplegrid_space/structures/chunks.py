"""Binary data on a shelf: chunks, and one header that says what they are and which of them count.

A writer stores its chunks under a generation of its own, and then names that in the header. So readers see
all of a write or none, and what a killed writer leaves goes with the next write.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

import msgspec

from tuplegrid_space import blobs
from tuplegrid_space.change import Change
from tuplegrid_space.errors import Conflict
from tuplegrid_space.pack import Pack, Put, Stored
from tuplegrid_space.store import Store
from tuplegrid_space.structures.shelf import Shelf, Slot

_HEADER = "header"


class Header(msgspec.Struct):
    generations: list[str]


H = TypeVar("H", bound=Header)


class Chunk(NamedTuple):
    stored: Stored
    data: bytearray | None


class Chunks(Generic[H]):
    def __init__(self, store: Store, kind: str, name: str, header: type[H]) -> None:
        self._shelf = Shelf(store, kind, name)
        self._store = store
        self._header = header
        self._replaced = f"the {kind} {name!r} has been replaced or deleted meanwhile"

    async def header(self) -> tuple[Slot, H | None]:
        slot = await self._shelf.get(_HEADER)
        return slot, msgspec.json.decode(slot.entry or b"null", type=self._header | None)

    async def check(self, generation: str) -> None:
        _, header = await self.header()
        if not header or generation not in header.generations:
            await self.discard(generation)  # whatever has been written to it since
            raise Conflict(self._replaced)

    async def locate(self, generation: str, number: int) -> Stored:
        return await self._shelf.locate(f"{generation}-{number}")

    async def read(self, generation: str, number: int) -> Chunk:
        """With no data if it was never written."""
        while (stored := await self.locate(generation, number)).pack.blob:
            with suppress(Conflict):
                return Chunk(stored, await blobs.download(self._store.bucket, stored.pack.blob))
        return Chunk(stored, None)

    async def write(self, seen: Stored, data: memoryview) -> bool:
        """False if the chunk has changed since it was seen. A blob holds the bytes as they are, and not as JSON."""
        await self._store.capacity.reserve(len(data))
        blob, keep = await blobs.upload(self._store.bucket, blobs.chunked(data))
        put = Put(seen.key, Pack(blob.id, [0], self._store.now(), blob=blob))
        if not (written := await self._store.commit_if_current(Change([seen], [put], notes=[keep]))):
            await self._store.drop_blobs([keep])
        return written

    async def add(self, generation: str, number: int, data: memoryview) -> None:
        while not await self.write(await self.locate(generation, number), data):
            pass

    async def publish(self, seen: Slot, header: H, chunks: int) -> None:
        """Make its last generation count, which has that many chunks, unless another writer has come between."""
        own, present = header.generations[-1], await self._shelf.contents()
        whole = sum(stored.key.id.startswith(own) for stored in present) == chunks
        if not (whole and await self._replace_header(seen, header, present)):
            await self.discard(own)
            raise Conflict(f"{self._replaced}; nothing was changed")

    async def _replace_header(self, seen: Slot, header: H | None, earlier: list[Stored]) -> bool:
        """Of the `earlier` chunks, those that no longer count go. Later ones are of writers that will see this."""
        entry = msgspec.Raw(msgspec.json.encode(header))
        if replaced := await self._store.commit_if_current(seen.replaced_by(entry, self._store.now())):
            kept = (_HEADER, *(header.generations if header else ()))
            await self._shelf.remove([stored for stored in earlier if not stored.key.id.startswith(kept)])
        return replaced

    async def discard(self, generation: str) -> None:
        await self._shelf.remove([s for s in await self._shelf.contents() if s.key.id.startswith(generation)])

    async def delete(self, generation: str | None = None) -> None:
        """That generation, or whichever there is. A null header keeps writers out until the chunks are gone."""
        while True:
            seen, header = await self.header()
            if generation and not (header and generation in header.generations):
                raise Conflict(self._replaced)
            if await self._replace_header(seen, None, await self._shelf.contents()):
                break
        await self._shelf.swap(_HEADER, lambda entry: None if bytes(entry or b"") == b"null" else entry)
