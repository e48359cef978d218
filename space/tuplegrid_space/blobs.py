"""Data that does not fit one message: chunks, and a `ref` key that says whether anything needs them.

The ref is written first, as pending. The commit that refers to the blob marks it kept, and the commit
that drops the last reference removes it. A sweep removes refs that stay pending. Each of these, and each chunk,
is checked against the ref. So no blob is both referred to and swept, and a write that arrives late does no harm.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tuplegrid_space.bucket import Bucket
from tuplegrid_space.change import blob_key
from tuplegrid_space.errors import Conflict
from tuplegrid_space.keys import new_id
from tuplegrid_space.messages import Write
from tuplegrid_space.pack import CHUNK_BYTES, Blob

PENDING, KEPT = b"pending", b"kept"


def chunked(data: memoryview) -> Iterator[bytes]:
    return (bytes(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))


async def upload(bucket: Bucket, chunks: Iterable[bytes]) -> tuple[Blob, Write]:
    """Returns the blob, and the write that the commit must include in order to keep it."""
    blob, count, pending = new_id(), 0, 0
    ref = blob_key(blob, "ref")
    while not pending:
        pending = await bucket.write_checked([Write(ref, PENDING, expect=0)]) or (await bucket.last(ref)).seq
    for chunk in chunks:
        while not await bucket.write_checked([Write(blob_key(blob, count), chunk, pending, checked=ref)]):
            if (await bucket.last(ref)).seq != pending:
                raise Conflict("an upload stalled for so long that it was swept away; nothing was changed")
        count += 1
    return Blob(blob, count), Write(ref, KEPT, pending)


async def read_chunk(bucket: Bucket, blob: Blob, number: int) -> bytes:
    key = blob_key(blob.id, number)
    records = await bucket.snapshot(key) or [await bucket.last(key)]
    if not records[0].data:
        raise Conflict("a large entry was taken while it was being read")
    return records[0].data


async def download(bucket: Bucket, blob: Blob) -> bytearray:
    data = bytearray()
    for number in range(blob.chunks):
        data += await read_chunk(bucket, blob, number)
    return data
