"""Copies a space to a file as it was at one moment.

JetStream's own snapshot will not do. It reads the stream while commits go on, so an entry that moves
meanwhile is missed in both places. Here a scan is corrected by the messages stored while it ran.

The file is gzipped: a line with a Summary, and then for each key, oldest first, a line `[key, size]` and its value.
"""

from __future__ import annotations

import asyncio
import gzip
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import msgspec

from tuplegrid_space import members
from tuplegrid_space.bucket import CATALOG, Bucket
from tuplegrid_space.catalog import BARRIER, FORMAT
from tuplegrid_space.errors import Invalid, Unavailable
from tuplegrid_space.keys import State
from tuplegrid_space.link import REQUEST_TIMEOUT
from tuplegrid_space.messages import Record
from tuplegrid_space.pack import encode_pack, parse
from tuplegrid_space.store import Store

_BEFORE_THE_VALUES = 1
"""A restore stores one message that marks the space as unfinished, and then the values without a gap."""
_ATTEMPTS = 3


class Summary(msgspec.Struct):
    what: Literal["tuplegrid backup"]
    format: int
    space: str
    at: float
    keys: int
    size: int
    transient: bool


def back_up(url: str | None, space: str, file: Path) -> Summary:
    """`file` is replaced only by a whole backup."""
    try:
        if file.exists() and not file.is_file():
            raise Invalid(f"cannot write {file}: it is not a regular file")
        with (
            TemporaryDirectory(prefix=".tuplegrid-backup-", dir=file.parent) as folder,
            closing(_Latest(Path(folder, "latest"))) as latest,
        ):
            summary = asyncio.run(_copy(Store(space, url, create=False), latest))
            _write(draft := Path(folder, "draft"), summary, latest)
            draft.replace(file)
        _sync(file.parent)
    except (OSError, sqlite3.Error) as error:
        raise Invalid(f"cannot write {file}: {getattr(error, 'strerror', error)}") from None
    return summary


class _Latest:
    """Each key's last message. It is on disk, since a space can be larger than memory."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE latest (key TEXT UNIQUE, seq INTEGER PRIMARY KEY, data BLOB)"
        )
        self.close = self._db.close

    def __iter__(self) -> Iterator[Record]:
        return map(Record._make, self._db.execute("SELECT * FROM latest ORDER BY seq"))

    def add(self, records: Iterable[Record]) -> None:
        self._db.executemany(
            "INSERT INTO latest VALUES (?, ?, ?) ON CONFLICT (key)"
            " DO UPDATE SET seq = excluded.seq, data = excluded.data WHERE excluded.seq > seq",
            records,
        )

    def clear(self) -> None:
        self._db.execute("DELETE FROM latest")

    def renumber(self) -> None:
        """An open barrier names a sequence number. It gets the one that a restore gives to the same place."""
        for row in self._db.execute("SELECT * FROM latest WHERE key GLOB ?", [f"e.*{BARRIER}.*"]).fetchall():
            with suppress(ValueError):  # what is damaged is set aside after a restore, too
                barrier = parse(*row)
                if members.is_barrier(barrier.key) and (through := members.through_of(barrier)):
                    (place,) = self._db.execute(
                        "SELECT count(*) FROM latest WHERE seq <= ? AND key != ?", (through, CATALOG)
                    ).fetchone()
                    pack = members.moved(barrier, State.READY, _BEFORE_THE_VALUES + place).pack
                    self._db.execute("UPDATE latest SET data = ? WHERE key = ?", (encode_pack(pack), row[0]))

    def prune(self) -> tuple[int, int]:
        """Drop markers, and the chunks of removed blobs. Returns the number and size of the keys left."""
        self._db.execute("DELETE FROM latest WHERE length(data) = 0")
        self._db.execute(
            "DELETE FROM latest WHERE key GLOB 'b.*.[0-9]*'"
            " AND rtrim(key, '0123456789') || 'ref' NOT IN (SELECT key FROM latest)"
        )
        keys, size = self._db.execute(
            "SELECT count(*), total(length(key) + length(data)) FROM latest"
        ).fetchone()
        return keys, int(size)


class _Missed(Exception):
    """A message was stored that the backup did not see."""


async def _copy(store: Store, latest: _Latest) -> Summary:
    bucket = (await store.open()).bucket
    try:
        for _ in range(_ATTEMPTS):
            latest.clear()
            with suppress(_Missed):
                await _copy_once(bucket, latest)
                keys, size = latest.prune()
                latest.renumber()
                return Summary(
                    "tuplegrid backup",
                    FORMAT,
                    bucket.space,
                    bucket.now(),
                    keys,
                    size,
                    bucket.config["storage"] == "memory",
                )
    finally:
        await store.close()
    raise Unavailable(
        f"the connection or the leader changed in each of {_ATTEMPTS} tries; nothing was written"
    )


async def _copy_once(bucket: Bucket, latest: _Latest) -> None:
    stored: asyncio.Queue[Record] = asyncio.Queue()
    async with bucket.listening([">"], lambda record, _: stored.put_nowait(record), missed=lambda: None):
        followed = start = (await bucket.info())["state"]["last_seq"]
        cursor = 0
        while cursor < start and (records := await bucket.page(">", cursor)):
            bounds = [cursor, *(record.seq for record in records)]
            cursor = bounds[-1]
            # A replica can be behind or ahead, so its page only shows where to look.
            if bucket.link.clustered:
                await asyncio.gather(*(_add_from_leader(bucket, *span, latest) for span in pairwise(bounds)))
            else:
                latest.add(records)
            while not stored.empty():
                followed = await _follow(stored, followed, latest)
        end = await bucket.last(">")  # a read never sees half a batch
        while followed < end.seq:
            followed = await _follow(stored, followed, latest)
    await bucket.info()  # raises if the space has been made anew meanwhile


async def _add_from_leader(bucket: Bucket, after: int, through: int, latest: _Latest) -> None:
    while after < through and (record := await bucket.next(">", after)):
        latest.add([record])
        after = record.seq


async def _follow(stored: asyncio.Queue[Record], followed: int, latest: _Latest) -> int:
    """Add the next message. Sequence numbers have no gaps, so a lost one shows."""
    with suppress(TimeoutError):
        async with asyncio.timeout(REQUEST_TIMEOUT):
            record = await stored.get()
        if record.seq <= followed + 1:
            latest.add([record])
            return max(followed, record.seq)
    raise _Missed


def _write(file: Path, summary: Summary, records: Iterable[Record]) -> None:
    file.touch(0o600)
    with gzip.open(file, "wb", compresslevel=1) as output:
        output.write(msgspec.json.encode(summary) + b"\n")
        for key, _, data in records:
            output.write(b"%b\n%b\n" % (msgspec.json.encode((key, len(data))), data))
    _sync(file)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
