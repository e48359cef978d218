"""Messages that another NATS client wrote into the bucket. They are kept, out of the way."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from tuplegrid_space.link import Refused, log
from tuplegrid_space.messages import Record, Write
from tuplegrid_space.pack import CHUNK_BYTES

if TYPE_CHECKING:
    from tuplegrid_space.bucket import Bucket, Found


async def set_aside(bucket: Bucket, record: Record) -> None:
    """Copy it to `x.`, and let its key hold what it did before. A plain put or delete leaves that beneath."""
    if {"*", ">"}.intersection(record.key.split(".")):
        return  # to replace such a key would replace all that it matches, so readers just pass over it
    history: list[Found] = []
    while found := await bucket.next_of_any_writer(record.key, history[-1].record.seq if history else 0):
        history.append(found)
    strangers = [each for each, ours in history if not ours or each.seq == record.seq]
    if not strangers:
        return
    log.warning("setting aside %r, which tuplegrid did not write", record.key)
    own = next((each.data for each, _ in reversed(history) if each not in strangers), b"")
    # In parts, since a whole message with our headers can be more than the server allows.
    writes = [
        Write(f"x.{seq}.{start // CHUNK_BYTES}", data[start : start + CHUNK_BYTES])
        for _, seq, data in strangers
        for start in range(0, len(data), CHUNK_BYTES)
    ]
    with suppress(Refused):  # somebody else got there first, or there is no room
        for write in [*writes, Write(record.key, own, expect=history[-1].record.seq)]:
            seq = await bucket.link.persist(partial(bucket.write, [write]))
        if not own:
            await bucket.purge(record.key, seq, wait=True)
