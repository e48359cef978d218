"""Makes a change of any size fit one batch, by moving what is too large into blobs."""

from __future__ import annotations

from tuplegrid_space import blobs, limits, manifest
from tuplegrid_space.bucket import BATCH_MESSAGES, Bucket
from tuplegrid_space.change import Change, to_writes
from tuplegrid_space.committer import BATCH_BYTES
from tuplegrid_space.keys import State
from tuplegrid_space.messages import Write
from tuplegrid_space.pack import CHUNK_BYTES, Put

_NEVER_STAGED = (State.HELD, State.SHARED, State.SPENT)


async def fit(bucket: Bucket, change: Change) -> list[Write]:
    """Edits the change, and returns its messages. It gains a note for each blob, and perhaps a manifest."""
    await _move_out_large_entries(bucket, change)
    writes = to_writes(change)
    if len(writes) >= BATCH_MESSAGES or sum(len(write.data) for write in writes) > BATCH_BYTES:
        await _stage(bucket, change)
        writes = to_writes(change)
    if len(writes) >= BATCH_MESSAGES:
        limits.COMMIT_KEYS.check(len(writes))
    return writes


async def _move_out_large_entries(bucket: Bucket, change: Change) -> None:
    large = [
        i for i, put in enumerate(change.puts) if put.pack.entries and len(put.pack.entries[0]) > CHUNK_BYTES
    ]
    limits.COMMIT_KEYS.check(len(large) + len(change.takes) + len(change.notes))
    for position in large:
        put = change.puts[position]
        blob, keep = await blobs.upload(bucket, blobs.chunked(memoryview(put.pack.entries[0])))
        change.puts[position] = put._replace(pack=put.pack.but(entries=[], blob=blob))
        change.notes.append(keep)


async def _stage(bucket: Bucket, change: Change) -> None:
    """Replace the packs that nobody needs back at once by a manifest, which is the last put."""
    taken = {stored.key for stored in change.takes}
    kept: list[Put] = []
    staged: list[Put] = []
    for put in change.puts:
        inherits = not put.new and (put.pack.blob or put.pack.turn)
        (kept if put.key.state in _NEVER_STAGED or put.key in taken or inherits else staged).append(put)
    if staged:
        job = manifest.owner_of(staged, change.takes)
        if any(key.job == job for key in taken):  # its outputs may name the jobs that it starts
            staged.sort(key=lambda put: put.key.job == job)
        turns = manifest.turns_ended(change.takes, kept)
        blob, keep = await blobs.upload(bucket, manifest.steps(staged, turns))
        change.puts = [*kept, manifest.manifest_for(blob, job, turns, bucket.now())]
        change.notes.append(keep)
