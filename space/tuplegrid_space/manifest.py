"""Commits too large for one batch.

Their new packs are staged in a blob, and the batch stores one manifest in their place. From then on the
commit has happened: any client can write the packs out, one chunk at a time, and all do before they read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import msgspec

from tuplegrid_space.keys import NONE, Key, Phase, State
from tuplegrid_space.pack import CHUNK_BYTES, Blob, Pack, Put, Stored, encode_pack

_PUTS_A_STEP = 900
decode_step = msgspec.json.Decoder(list[Put]).decode


def steps(puts: Sequence[Put], turns: Sequence[str]) -> Iterator[bytes]:
    step: list[bytes] = []
    size = 0
    for put in puts:
        encoded = encode_pack(put)
        if step and (len(step) == _PUTS_A_STEP or size + len(encoded) > CHUNK_BYTES):
            yield b"[%b]" % b",".join(step)
            step, size = [], 0
        step.append(encoded)
        size += len(encoded)
    yield b"[%b]" % b",".join(step)
    if turns:
        yield b"[]"  # the last step removes them, and must fit one batch


def turns_ended(takes: Sequence[Stored], kept: Sequence[Put]) -> list[str]:
    return sorted({stored.pack.turn for stored in takes} - {"", *(put.pack.turn for put in kept)})


def owner_of(puts: Sequence[Put], takes: Sequence[Stored]) -> str:
    """The job that the manifest keeps unfinished: the one that goes on, before any that the commit starts."""
    written = [put.key.job for put in puts if put.key.job != NONE]
    jobs = set(written)
    return next(
        (stored.key.job for stored in takes if stored.key.job in jobs), written[0] if written else NONE
    )


def manifest_for(blob: Blob, job: str, turns: list[str], now: float) -> Put:
    key = Key(Phase.WORK, State.MANIFEST, NONE, NONE, NONE, NONE, job, NONE, (), blob.id)
    return Put(key, Pack(blob.id, [0], now, blob=blob, turns=turns))


def next_step(manifest: Stored) -> int:
    return manifest.pack.numbers[0]


def after_step(manifest: Stored, now: float) -> list[Put]:
    assert manifest.pack.blob
    step = next_step(manifest) + 1
    if step == manifest.pack.blob.chunks:
        return []
    return [Put(manifest.key, manifest.pack.but(numbers=[step], written=now))]
