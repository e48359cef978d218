"""Copies a space to a file as it was at one moment, and brings it back.

JetStream's own snapshot will not do. It reads the stream while commits go on, so an entry that moves
meanwhile is missed in both places. Here a scan is corrected by the messages stored while it ran.

The file is gzipped: a line with a Summary, and then for each key a line `[seq, key, size]` and its value.
"""

from __future__ import annotations

import asyncio
import gzip
import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import msgspec
from cramjam import snappy

from tuplegrid_space.address import Address
from tuplegrid_space.bucket import Bucket, Record
from tuplegrid_space.catalog import FORMAT
from tuplegrid_space.errors import Invalid, NoSuchSpace, TuplegridError, Unavailable
from tuplegrid_space.link import REQUEST_TIMEOUT, Link, NoReply, Refused
from tuplegrid_space.store import CATALOG, PATIENCE, Store

_ATTEMPTS = 3
_LONGEST_LINE = 2**16
_CHUNK_BYTES = 128 * 1024
_CHUNK_RECORDS = 50
"""The server syncs each of them, and gives up on a chunk that takes five seconds."""
_UNFINISHED = Record(CATALOG, 1, b'{"format":"half-restored"}')
"""Stands in for the catalog until the end, so that clients refuse whatever an interrupted restore leaves."""


class Summary(msgspec.Struct):
    what: Literal["tuplegrid backup"]
    format: int
    space: str
    at: float
    last_seq: int
    keys: int
    size: int
    config: dict[str, Any]


def back_up(url: str | None, space: str, file: Path) -> Summary:
    """`file` is replaced only by a whole backup."""
    try:
        if file.exists() and not file.is_file():
            raise Invalid(f"cannot write {file}: it is not a regular file")
        with (
            TemporaryDirectory(prefix=".tuplegrid-backup-", dir=file.parent) as folder,
            closing(_Latest(Path(folder, "latest"))) as latest,
        ):
            summary = asyncio.run(_copy(Store(space, url), latest))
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
    bucket = (await store.open(create=False)).bucket
    try:
        for _ in range(_ATTEMPTS):
            latest.clear()
            with suppress(_Missed):
                config, last_seq = await _copy_once(bucket, latest)
                keys, size = latest.prune()
                return Summary(
                    "tuplegrid backup", FORMAT, bucket.space, bucket.now(), last_seq, keys, size, config
                )
    finally:
        await store.close()
    raise Unavailable(
        f"the connection or the leader changed in each of {_ATTEMPTS} tries; nothing was written"
    )


async def _copy_once(bucket: Bucket, latest: _Latest) -> tuple[dict[str, Any], int]:
    """Returns the stream's configuration, and the sequence number at which the copy stands."""
    stored: asyncio.Queue[Record] = asyncio.Queue()
    async with bucket.listening([">"], lambda record, _: stored.put_nowait(record), missed=lambda: None):
        before, cursor = await bucket.info(), 0
        followed = start = before["state"]["last_seq"]
        while cursor < start and (records := await bucket.page(">", cursor)):
            bounds = [cursor, *(record.seq for record in records)]
            cursor = bounds[-1]
            if (
                bucket.link.clustered
            ):  # a replica can be behind or ahead, so its page only shows where to look
                await asyncio.gather(*(_add_from_leader(bucket, *span, latest) for span in pairwise(bounds)))
            else:
                latest.add(records)
            while not stored.empty():
                followed = await _follow(stored, followed, latest)
        end = await bucket.last(">")  # a read never sees half a batch
        while followed < end.seq:
            followed = await _follow(stored, followed, latest)
    if (await bucket.info())["created"] != before["created"]:
        raise _Missed
    return before["config"], followed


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
        for key, seq, data in records:
            output.write(b"%b\n%b\n" % (msgspec.json.encode((seq, key, len(data))), data))
    _sync(file)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _records(source: gzip.GzipFile) -> Iterator[Record]:
    while line := source.readline(_LONGEST_LINE):
        seq, key, size = msgspec.json.decode(line, type=tuple[int, str, int])
        yield Record(key, seq, source.read(size + 1)[:-1])


def restore(url: str | None, file: Path) -> Summary:
    """The file is read to its end, where its checksum is, before the server hears of it."""
    try:
        with gzip.open(file) as source:
            summary = msgspec.json.decode(source.readline(_LONGEST_LINE), type=Summary)
            if summary.format != FORMAT:
                raise Invalid(
                    f"{file} is in format {summary.format}, and this tuplegrid reads format {FORMAT}"
                )
            first = source.tell()
            if sum(1 for _ in _records(source)) != summary.keys:
                raise EOFError
            source.seek(first)
            asyncio.run(_restore(Link(Address.parse(url), PATIENCE), summary, _records(source)))
    except EOFError:
        raise Invalid(f"{file} is cut short; nothing was changed") from None
    except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, UnicodeError):
        raise Invalid(f"{file} is damaged, or is not a tuplegrid backup; nothing was changed") from None
    except OSError as error:
        raise Invalid(f"cannot read {file}: {error.strerror or error}") from None
    return summary


async def _restore(link: Link, summary: Summary, records: Iterator[Record]) -> None:
    bucket = Bucket(link, summary.space)
    await link.open()
    try:
        if not await _make_way(bucket):
            raise Invalid(f"the space {bucket.space!r} exists; delete it first. Nothing was changed")
        replicas = int(link.address.options.get("replicas", 3 if link.clustered else 1))
        config = summary.config | {"num_replicas": replicas, "placement": None}
        state = {"first_seq": 1, "last_seq": summary.last_seq + 1, "bytes": summary.size}
        request = msgspec.json.encode({"config": config, "state": state})
        inlet = (await link.request_json(f"$JS.API.STREAM.RESTORE.{bucket.stream}", request))[
            "deliver_subject"
        ]
        try:
            await _send(link, inlet, _archive(bucket, state, records))
        except BaseException:
            with suppress(TuplegridError):
                await link.request(inlet, b"")
            with suppress(TuplegridError):
                await _make_way(bucket)
            raise
        await link.persist(lambda: _check_replicas(bucket), patience=PATIENCE + summary.size / 1e6)
    finally:
        await link.close()


async def _make_way(bucket: Bucket) -> bool:
    """Whether the name is free, once what an interrupted restore has left is gone."""
    with suppress(NoSuchSpace):
        await bucket.open(create=False)
        if await bucket.last(CATALOG) != _UNFINISHED:
            return False
        await bucket.destroy()
    return True


async def _send(link: Link, inlet: str, parts: Iterator[bytes]) -> None:
    for chunk in _chunks(parts):
        (reply,) = await link.request(inlet, chunk)
        if reply.data:
            raise Refused(msgspec.json.decode(reply.data)["error"])
    await link.request_json(inlet, b"")


async def _check_replicas(bucket: Bucket) -> None:
    """The server answers once one of them has it all."""
    replicas = (await bucket.info()).get("cluster", {}).get("replicas", [])
    if not all(replica["current"] for replica in replicas):
        raise NoReply("it is restored, but not yet on every replica")


def _chunks(parts: Iterator[bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for count, part in enumerate(parts, 1):
        waiting += part
        while len(waiting) > _CHUNK_BYTES or (waiting and count % _CHUNK_RECORDS == 0):
            yield bytes(snappy.compress(waiting[:_CHUNK_BYTES]))
            del waiting[:_CHUNK_BYTES]
    if waiting:
        yield bytes(snappy.compress(waiting))


def _archive(bucket: Bucket, state: dict[str, int], records: Iterable[Record]) -> Iterator[bytes]:
    """As nats-server's `archive` package has it. Nothing else lets a client choose sequence numbers."""
    now = time.time_ns()

    def part(name: str, seq: int, data: bytes, at: int = now) -> bytes:
        numbers = (len(name.encode()), at << 1, seq, 0, len(data))  # the time is signed; there are no headers
        return b"".join([*map(_varint, numbers), name.encode(), data])

    yield b"NATSARC1" + part("state.json", 0, msgspec.json.encode(state))
    yield part(bucket.prefix + CATALOG, _UNFINISHED.seq, _UNFINISHED.data)
    catalog = b""
    for key, seq, data in records:
        if key == CATALOG:
            catalog = data
        else:
            yield part(bucket.prefix + key, seq, data)
    yield part(bucket.prefix + CATALOG, state["last_seq"], catalog) + part("", 0, b"", at=0)


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
