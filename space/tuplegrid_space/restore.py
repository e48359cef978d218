"""Makes a space from a backup. Its values are written in their old order, and the catalog last."""

from __future__ import annotations

import asyncio
import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from tuplegrid_space.address import Address
from tuplegrid_space.backup import Summary
from tuplegrid_space.bucket import BATCH_MESSAGES, CATALOG, Bucket
from tuplegrid_space.catalog import FORMAT, HALF_RESTORED
from tuplegrid_space.committer import BATCH_BYTES
from tuplegrid_space.errors import Invalid, NoSuchSpace, TuplegridError, Unavailable
from tuplegrid_space.link import Link
from tuplegrid_space.messages import Write
from tuplegrid_space.store import PATIENCE

_LONGEST_LINE = 2**16
_UNFINISHED = msgspec.json.encode({"format": HALF_RESTORED})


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
            if sum(1 for _ in _values(source)) != summary.keys:
                raise EOFError
            source.seek(first)
            asyncio.run(_restore(Link(Address.parse(url), PATIENCE), summary, _values(source)))
    except EOFError:
        raise Invalid(f"{file} is cut short; nothing was changed") from None
    except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, UnicodeError):
        raise Invalid(f"{file} is damaged, or is not a tuplegrid backup; nothing was changed") from None
    except OSError as error:
        raise Invalid(f"cannot read {file}: {error.strerror or error}") from None
    return summary


def _values(source: gzip.GzipFile) -> Iterator[Write]:
    while line := source.readline(_LONGEST_LINE):
        key, size = msgspec.json.decode(line, type=tuple[str, int])
        yield Write(key, source.read(size + 1)[:-1])


async def _restore(link: Link, summary: Summary, values: Iterator[Write]) -> None:
    bucket = Bucket(link, summary.space)
    await link.open()
    try:
        if not await _make_way(bucket):
            raise Invalid(f"the space {bucket.space!r} exists; delete it first. Nothing was changed")
        await bucket.open(create=True, transient=summary.transient)
        stored = await _append(bucket, [Write(CATALOG, _UNFINISHED)], 0)
        try:
            for batch in _batches(values):
                stored = await _append(bucket, batch, stored)
        except BaseException:
            with suppress(TuplegridError):
                await _make_way(bucket)
            raise
    finally:
        await link.close()


async def _append(bucket: Bucket, batch: list[Write], after: int) -> int:
    """Once, and right after that sequence number. Returns the last one."""
    checked = [batch[0]._replace(expect=after, checked=">"), *batch[1:]]
    while not await bucket.write_checked(checked):
        if (last := await bucket.last(">")).seq > after:
            if last == (batch[-1].key, after + len(batch), batch[-1].data):
                break
            raise Unavailable(f"another client wrote to the space {bucket.space!r} during its restore")
    return after + len(batch)


async def _make_way(bucket: Bucket) -> bool:
    """Whether the name is free, once what an interrupted restore has left is gone."""
    with suppress(NoSuchSpace):
        await bucket.open(create=False)
        if bucket.seen and (await bucket.last(CATALOG)).data != _UNFINISHED:
            return False
        await bucket.destroy()
    return True


def _batches(values: Iterator[Write]) -> Iterator[list[Write]]:
    batch: list[Write] = []
    catalog, size = [], 0
    for value in values:
        if value.key == CATALOG:
            catalog.append(value)
            continue
        batch.append(value)
        size += len(value.data)
        if len(batch) == BATCH_MESSAGES or size >= BATCH_BYTES // 2:
            yield batch
            batch, size = [], 0
    yield from filter(None, [batch, catalog])
