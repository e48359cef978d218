"""Decides under which key each entry goes. All of it is pure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import msgspec

from tuplegrid_space import limits
from tuplegrid_space.catalog import BARRIER, Catalog, Layout
from tuplegrid_space.cells import number_or_truth, spelling_in
from tuplegrid_space.durations import Duration, lease_seconds, seconds
from tuplegrid_space.entry import Entry, Fields, Schema, check_kind, check_types, encode, fields_of
from tuplegrid_space.errors import Invalid
from tuplegrid_space.keys import NONE, Key, Phase, State, digest, name_token, new_id, value_token
from tuplegrid_space.pack import Failure, Pack, Put, Stored
from tuplegrid_space.template import matches

PACK_ENTRIES = 250
PACK_BYTES = 128 * 1024


class Drafts(msgspec.Struct, omit_defaults=True):
    """Entries of one kind, waiting to be written."""

    schema: Schema
    entries: list[msgspec.Raw]
    job: str = NONE
    lease: float | None = None
    delay: float = 0
    text: bool = False
    onward: bool = False
    """They are meant for a stage: if none takes them they are stranded, and are not results."""
    aside: bool = False
    """They belong to the job only if a stage takes them."""


def draft(entries: Iterable[Any], kind: str | None, lease: Duration | None, delay: Duration) -> list[Drafts]:
    """Encode entries. `kind` is for the dicts among them."""
    options: dict[str, Any] = {
        "lease": lease_seconds(lease),
        "delay": seconds(delay, "delay"),
    }
    drafts = []
    for cls, run in groupby(entries, type):
        encoded = [encode(entry) for entry in islice(run, limits.COMMIT_ENTRIES.most + 1)]
        limits.COMMIT_ENTRIES.check(len(encoded))
        if issubclass(cls, Entry):
            for entry in encoded:
                check_types(entry, cls)
            drafts.append(Drafts(cls.__schema__, encoded, **options))
        elif kind is None:
            raise Invalid("a dict has no kind of its own: pass kind='Name', or write an Entry")
        else:
            drafts.append(Drafts(Schema(check_kind(kind)), encoded, **options))
    if kind and drafts and not any(kind in (each.schema.kind, *each.schema.bases) for each in drafts):
        raise Invalid(
            f"a {drafts[0].schema.kind} keeps its own kind; to write it as {kind!r}, make it a dict"
        )
    return drafts


def file_drafts(catalog: Catalog, all_drafts: Sequence[Drafts], now: float) -> list[Put]:
    alike: dict[tuple[Any, ...], list[Drafts]] = defaultdict(list)
    for d in all_drafts:
        alike[d.schema.kind, d.job, d.lease, d.delay, d.text, d.onward, d.aside].append(d)
    puts = []
    for group in alike.values():
        drafts = group[0]
        entries = [entry for each in group for entry in each.entries]
        due = now + drafts.delay if drafts.delay else 0
        expires = 0 if drafts.lease is None else now + drafts.delay + drafts.lease
        for key, positions in _sort(catalog, drafts.schema.kind, entries, drafts.onward):
            job = NONE if drafts.aside and key.phase == Phase.REST else drafts.job
            for run in _packs([entries[i] for i in positions], key):
                pack = Pack(
                    new_id(), list(range(len(run))), now, run, text=drafts.text, due=due, expires=expires
                )
                puts.append(
                    Put(_free_key(key._replace(job=job, id=pack.origin), pack, now), pack, new=not due)
                )
    return puts


def refile(catalog: Catalog, stored: Stored, entries: list[msgspec.Raw], now: float) -> list[Put]:
    """File a pack's entries anew, under today's stages."""
    puts = []
    for key, positions in _sort(catalog, stored.kind, entries, onward=stored.key.phase != Phase.REST):
        for part in [positions] if key.group == NONE else [[position] for position in positions]:
            whole = len(part) == stored.size
            moved = key._replace(job=stored.key.job, id=stored.key.id if whole else new_id())
            pack = stored.pack.pick(part).but(turn="")
            puts.append(Put(_free_key(moved, pack, now), pack))
    return puts


def _sort(
    catalog: Catalog, kind: str, entries: Sequence[msgspec.Raw], onward: bool
) -> Iterator[tuple[Key, Sequence[int]]]:
    """Group entries by the tokens that their fields decide."""
    layout = catalog.layout(kind)
    places: dict[tuple[str, str, tuple[str, ...]], Any] = defaultdict(list)
    if layout.needs_fields:
        for position, entry in enumerate(entries):
            places[place(layout, fields_of(entry))].append(position)
    else:
        places[place(layout, {})] = range(len(entries))
    token = name_token(kind)
    for (lane, group, indexed), positions in places.items():
        phase, state = Phase.WORK if onward or lane != NONE else Phase.REST, State.READY
        if kind.endswith(BARRIER):
            state = State.WAITING
        elif any(queue.id == lane and queue.gathers and queue.kinds for queue in layout.queues):
            phase, state = Phase.GATHERED, State.MEMBER
        yield Key(phase, state, lane, token, layout.routing, NONE, NONE, group, indexed), positions


def place(layout: Layout, fields: Fields) -> tuple[str, str, tuple[str, ...]]:
    """An entry's lane, ordered group and indexed tokens."""
    indexed = tuple([value_token(fields.get(field)) for field in layout.index])
    takers = [queue for queue in layout.queues if not queue.where or matches(queue.where, fields)]
    for queue in takers:
        if queue.order_by:  # a competing stage would break the order, so this one gets it alone
            key = fields.get(spelling_in(fields, queue.order_by))
            # Cells that a class may read as one number are one group. A wider group keeps every order.
            key = number_or_truth(key.strip()) if isinstance(key, str) else key
            key = int(key) if isinstance(key, bool) else key
            return queue.id, digest([queue.id, key], size=10), indexed
        if queue.gathers:
            return queue.id, NONE, indexed
    return "-".join([queue.id for queue in takers]) or NONE, NONE, indexed


def _packs(entries: list[msgspec.Raw], key: Key) -> Iterator[list[msgspec.Raw]]:
    most = PACK_ENTRIES if key.group == NONE else 1
    for start in range(0, len(entries), most):
        yield from _within_size(entries[start : start + most])


def _within_size(run: list[msgspec.Raw]) -> Iterator[list[msgspec.Raw]]:
    if len(run) == 1 or sum(map(len, run)) <= PACK_BYTES:
        yield run
    else:
        yield from _within_size(run[: len(run) // 2])
        yield from _within_size(run[len(run) // 2 :])


def _free_key(key: Key, pack: Pack, now: float) -> Key:
    """The key of a pack that nobody holds."""
    if key.state in (State.MEMBER, State.WAITING):
        return key
    if pack.due > now:
        return key._replace(state=State.LATER, mark=wake_mark(pack.due, now))
    waits_for_turn = key.group != NONE and not pack.turn
    mark = expiry_mark(pack.expires, now) if pack.expires else NONE
    return key._replace(state=State.PARKED if waits_for_turn else State.READY, mark=mark)


# A mark is a time, in eighths of a second, at which upkeep looks at the key again. Distant times are
# rounded coarsely, so that a space has few cells however many deadlines its entries have.
def _coarseness(ticks_away: float) -> int:
    return int(16 ** math.floor(math.log(max(ticks_away, 1), 16)))


def wake_mark(due: float, now: float) -> str:
    """Early rather than late: an entry that wakes too soon is filed again, more finely."""
    step = _coarseness((due - now) * 8)
    return str(math.ceil(due * 8) if step == 1 else math.floor(due * 8 / step) * step)


def expiry_mark(expires: float, now: float) -> str:
    """Late rather than early: readers check the exact deadline themselves."""
    step = _coarseness((expires - now) * 8)
    return str(math.ceil(expires * 8 / step) * step)


def mark_time(mark: str) -> float:
    return int(mark) / 8


def part_of(stored: Stored, positions: Iterable[int], **changes: Any) -> Put:
    """Some of a pack's entries, in the same place. A whole pack keeps its id, by which its lease finds it."""
    pack = stored.pack.pick(positions)
    key = stored.key if pack is stored.pack else stored.key._replace(id=new_id())
    return Put(key, pack.but(**changes) if changes else pack)


def split(stored: Stored, positions: range, size: int) -> list[Put]:
    return [part_of(stored, positions[start : start + size]) for start in range(0, len(positions), size)]


def whole(stored: Stored, **changes: Any) -> Put:
    return part_of(stored, range(stored.size), **changes)


def without(stored: Stored, positions: Iterable[int]) -> list[Put]:
    """What stays under a key when some of its entries leave."""
    gone = set(positions)
    rest = [position for position in range(stored.size) if position not in gone]
    return [Put(stored.key, stored.pack.pick(rest))] if rest else []


def freed(put: Put, now: float) -> Put:
    pack = put.pack.but(readers=[], on_trial="")
    return Put(_free_key(put.key, pack, now), pack)


def retimed(stored: Stored, now: float, **changes: Any) -> Put:
    """If its delay has ended, it is new to listeners."""
    put = freed(whole(stored, **changes), now)
    return put._replace(new=put.key.state != stored.key.state and not stored.pack.failure)


def held(put: Put, holder: str) -> Put:
    return Put(put.key._replace(state=State.HELD, mark=holder), put.pack.but(readers=[]))


def shared(put: Put, readers: list[str], now: float) -> Put:
    if not readers:
        return freed(put, now)
    return Put(put.key._replace(state=State.SHARED, mark=NONE), put.pack.but(readers=readers))


def dead(put: Put, failure: Failure) -> Put:
    key = put.key._replace(phase=Phase.DEAD, state=State.DEAD, lane=NONE, mark=name_token(failure.stage))
    return Put(key, put.pack.but(failure=failure, turn="", on_trial="", due=0))


def all_dead(stored: Stored, failure: Failure) -> list[Put]:
    return [dead(put, failure) for put in split(stored, range(stored.size), 1)]
