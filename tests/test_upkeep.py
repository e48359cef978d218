"""Upkeep acts on what a client believes, which may be out of date."""

import time
from contextlib import suppress

import pytest

from handlers import Doc
from support import Service, all_keys, leftovers, numbers, store_of, until
from tuplegrid import AsyncSpace, Space, Unavailable
from tuplegrid_space import blobs, members, upkeep
from tuplegrid_space.backup import back_up
from tuplegrid_space.barriers import Barriers
from tuplegrid_space.catalog import Catalog
from tuplegrid_space.change import Change
from tuplegrid_space.entry import Schema, encode
from tuplegrid_space.filing import Drafts
from tuplegrid_space.keys import Key, Phase, State
from tuplegrid_space.restore import restore
from tuplegrid_space.sweeper import Sweeper
from tuplegrid_space.turns import Turns

GATHER = {"handler": "total", "gather": {}}


def states(space):
    return sorted(Key.parse(key).state for key in leftovers(space) if key.startswith("e."))


def the_one(space, pattern):
    (stored,) = next(space.iterate_async(lambda inner: inner.store.scan(pattern)))
    return stored


def test_a_gather_is_not_dissolved_when_its_catalog_arrives_during_the_check(grid, monkeypatch):
    grid.define(GATHER)
    grid.submit(numbers(2))
    until(lambda: states(grid.space) == ["member", "waiting"])
    store = store_of(grid.space)
    current, store.catalog = store.catalog, Catalog()

    async def already_adopted():
        store.catalog = current
        return False

    monkeypatch.setattr(store, "refresh", already_adopted)
    grid.space._run(upkeep.tend(store, grid.space._run(store.census())))
    assert states(grid.space) == ["member", "waiting"]


def test_members_are_no_orphans_while_their_barrier_is_in_a_manifest(grid, monkeypatch):
    grid.define(GATHER)
    read_chunk = blobs.read_chunk

    async def sweep_in_between(bucket, blob, number):
        if number == 1 and bucket is store_of(grid.space).bucket:
            async with AsyncSpace.connect(grid.space.name, grid.url) as keeper:
                await Sweeper(keeper.store).sweep()
        return await read_chunk(bucket, blob, number)

    monkeypatch.setattr(blobs, "read_chunk", sweep_in_between)
    with grid.space.transaction() as transaction:
        transaction.submit("test", [{"text": "x" * 100_000}] * 90)
    assert (grid.stage().gathered, grid.space.dead.count()) == (90, 0)


def test_a_groups_turn_lasts_until_the_manifest_of_its_commit_is_written_out(grid, monkeypatch):
    grid.define({"handler": "same", "orderBy": "key"})
    space, store, expand = grid.space, store_of(grid.space), store_of(grid.space).expand
    grid.submit({"key": 1})
    parked = the_one(space, Key())
    space._run(Turns(store, parked.key.lane)._advance(parked.key.group))
    ready, turns = the_one(space, Key(state=State.READY)), []

    async def look_and_expand(manifest):
        turns.append((await store.bucket.last(ready.pack.turn)).data)
        await expand(manifest)

    monkeypatch.setattr(store, "expand", look_and_expand)
    outputs = Drafts(Schema("Out"), [encode({"text": "x" * 100_000})] * 90)
    space._run(store.commit(Change([ready], drafts=[outputs])))
    assert turns == [b"taken"]
    until(lambda: ready.pack.turn not in all_keys(space))


def test_a_member_that_came_too_late_is_a_dead_letter_after_a_restore_too(grid, tmp_path):
    grid.define(GATHER)
    space, store = grid.space, store_of(grid.space)
    for n in range(10):
        space.write(Doc(n=n))
    job, queue = grid.submit({"n": 1}), store.catalog.stations["test/s0"].queue
    space._run(Barriers(store, queue, skip_dead=False)._look())
    late = Drafts(Schema(queue.kinds[0]), [encode({"n": 2})], job.id, onward=True)
    space._run(store.commit(Change(drafts=[late])))
    barrier = the_one(space, Key(Phase.WORK, State.READY))
    space._run(store.commit(Change([barrier], [members.moved(barrier, State.SPENT)])))
    back_up(grid.url, space.name, file := tmp_path / "backup")
    space._run(store.bucket.destroy())
    restore(grid.url, file)
    with Space.connect(space.name, grid.url) as copy:
        copy._run(upkeep.rewrite(store_of(copy), Key(state=State.SPENT), upkeep.without_members))
        assert [letter.entry for letter in copy.dead.list()] == [{"n": 2}]


def test_a_client_of_a_deleted_space_leaves_its_successor_alone_and_the_service_moves_on(grid, shell):
    call, file = Service(shell, grid.url).of(grid.space.name), shell.folder / "backup"

    def stages():
        with suppress(AssertionError):
            return [len(each["stages"]) for each in call("status")["pipelines"]]

    grid.define(GATHER)
    grid.submit(numbers(2))
    back_up(grid.url, grid.space.name, file)
    for n in range(10):
        grid.space.write(Doc(n=n))
    grid.define({"handler": "same"}, {"handler": "same"})
    until(lambda: stages() == [2])
    with Space.connect(grid.space.name, grid.url) as admin:
        admin._run(store_of(admin).bucket.destroy())
    restore(grid.url, file)
    until(lambda: store_of(grid.space).bucket.link.closed)
    with pytest.raises(Unavailable, match="deleted and made anew"):
        grid.space.write(Doc(n=0))
    until(lambda: stages() == [1])
    with Space.connect(grid.space.name, grid.url) as copy:
        assert states(copy) == ["member", "waiting"]


def test_after_a_sleep_the_servers_time_is_read_anew_and_no_holder_is_taken_for_dead(space, monkeypatch):
    bucket, true_time = store_of(space).bucket, time.time
    space.write(Doc(n=1))
    bucket._clock_offset -= 300
    monkeypatch.setattr(time, "time", lambda: true_time() + 300)
    until(lambda: abs(bucket.now() - true_time()) < 60, timeout=30)
    assert bucket.link.steady_for < 30


def test_a_refused_commit_leaves_none_of_its_chunks(space):
    for _ in range(3):
        space.write({"text": "x" * 600_000}, kind="Large", id="same")
    until(lambda: sum(key.startswith("b.") for key in all_keys(space)) == 3)
