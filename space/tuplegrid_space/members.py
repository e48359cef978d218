"""What a gather stage is given for one job: the members, and the barrier that stands for them.

Members wait outside the work phase, and never move. The barrier is one ordinary entry, so the commit that
takes it is what makes the stage fire once. That commit leaves it spent, until its members are removed.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import msgspec

from tuplegrid_space import filing
from tuplegrid_space.catalog import BARRIER, Queue
from tuplegrid_space.errors import Conflict
from tuplegrid_space.keys import NONE, Key, Phase, State, name_token, token_name
from tuplegrid_space.pack import Failure, Put, Stored
from tuplegrid_space.store import Store
from tuplegrid_space.trail import Trail


class Part(NamedTuple):
    kind: str
    text: bool
    entries: list[msgspec.Raw]


class Round(msgspec.Struct, omit_defaults=True):
    """An entry in a gather stage's queue: a barrier, or one group of its members."""

    through: int = 0
    """Of a barrier that has opened: no member of it has a higher sequence number."""
    key: Any = None
    parts: list[Part] = []


def is_barrier(key: Key) -> bool:
    return token_name(key.kind).endswith(BARRIER)


def through_of(barrier: Stored) -> int:
    return msgspec.json.decode(barrier.pack.entries[0], type=Round).through


def stage_of(barrier: Stored) -> str:
    return barrier.kind.removesuffix(BARRIER)


def _lane_of(stage: str) -> str:
    return Queue((), gathers=stage).id


def pattern_of(stage: str, job: str) -> Key:
    return Key(Phase.GATHERED, State.MEMBER, _lane_of(stage), job=job)


def barrier_of(stage: str, job: str) -> Key:
    return Key(kind=name_token(stage + BARRIER), job=job)


def moved(barrier: Stored, state: State, through: int = 0) -> Put:
    entry = msgspec.Raw(msgspec.json.encode(Round(through or through_of(barrier))))
    key = barrier.key._replace(phase=Phase.WORK, state=state, lane=_lane_of(stage_of(barrier)), mark=NONE)
    return Put(key, barrier.pack.but(entries=[entry]))


async def read(store: Store, stage: str, job: str, through: int) -> AsyncIterator[Part]:
    await store.bucket.await_leader(through)
    async for packs in store.scan(pattern_of(stage, job)):
        for stored in packs:
            if stored.seq <= through:
                yield Part(stored.kind, stored.pack.text, await store.entries(stored))
    if not await has_barrier(store, stage, job):
        raise Conflict("the job has been cancelled, and members may be missing")


def too_late(store: Store, member: Stored, stage: str) -> list[Put]:
    reason = "it reached this gather stage after that had fired for its job, or in no job of this pipeline"
    return filing.all_dead(member, Failure(stage, reason, at=store.now()))


async def has_barrier(store: Store, stage: str, job: str) -> bool:
    return not await Trail(store, barrier_of(stage, job)).is_clear()
