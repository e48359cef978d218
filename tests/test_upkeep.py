"""Upkeep acts on what a client believes, which may be out of date."""

import asyncio
import time
from contextlib import suppress

import pytest

from handlers import Doc
from support import Service, all_keys, leftovers, numbers, store_of, until
from tuplegrid import AsyncSpace, Missed, Space, Unavailable
from tuplegrid_space import blobs, members, upkeep
from tuplegrid_space.backup import back_up
from tuplegrid_space.barriers import Barriers
from tuplegrid_space.bucket import Bucket
from tuplegrid_space.catalog import Catalog
from tuplegrid_space.census import Census, Receipt
from tuplegrid_space.change import Change
from tuplegrid_space.entry import Schema, encode
from tuplegrid_space.filing import Drafts, draft, retimed
from tuplegrid_space.keys import Key, Phase, State
from tuplegrid_space.link import Link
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
    listener = grid.space.notify(Doc)
    with Space.connect(grid.space.name, grid.url) as admin:
        admin._run(store_of(admin).bucket.destroy())
    restore(grid.url, file)
    until(lambda: store_of(grid.space).bucket.link.closed)
    with pytest.raises(Unavailable, match="deleted and made anew"):
        grid.space.write(Doc(n=0))
    with pytest.raises(Missed):
        listener.get(30)
    with pytest.raises(Unavailable, match="deleted and made anew"):
        listener.get(30)
    until(lambda: stages() == [1])
    with Space.connect(grid.space.name, grid.url) as copy:
        assert states(copy) == ["member", "waiting"]


def test_after_a_sleep_the_servers_time_is_read_anew(space, monkeypatch):
    bucket, true_time = store_of(space).bucket, time.time
    bucket._clock_offset -= 300
    monkeypatch.setattr(time, "time", lambda: true_time() + 300)
    until(lambda: abs(bucket.now() - true_time()) < 60, timeout=30)


def test_after_a_sleep_no_holder_is_taken_for_dead(space, other, monkeypatch):
    space.write(Doc(n=1))
    keeper, true_time = store_of(other), time.time
    with space.transaction() as transaction:
        transaction.take(Doc)
        monkeypatch.setattr(time, "time", lambda: true_time() + 300)
        keeper.bucket._clock_offset += 300
        other._run(upkeep.tend(keeper, other._run(keeper.census())))
    assert space.count(Doc) == 0


def show_once(monkeypatch, records):
    """As a replica that is behind would."""
    page, stale = Bucket.page, [records]

    async def answer(*arguments):
        return stale.pop() if stale else await page(*arguments)

    monkeypatch.setattr(Bucket, "page", answer)


def test_a_job_is_not_cancelled_for_a_lease_that_has_been_renewed(grid, monkeypatch):
    grid.define({"handler": "same"})
    space, store, job = grid.space, store_of(grid.space), grid.submit(numbers(3))
    (put,) = space._run(store.file(draft([{}], "Anchor", lease=1e-6, delay=0)))
    (old,) = space._run(store.commit(Change(puts=[put._replace(pack=put.pack.but(anchors=job.id))])))
    records = space._run(store.bucket.page(str(old.key), 0))
    space._run(store.commit(Change([old], [retimed(old, store.now(), expires=0)])))
    show_once(monkeypatch, records)
    space._run(upkeep.rewrite(store, old.key, upkeep._timed_out))
    assert grid.stage().depth == 3


def test_a_dictionary_lists_no_key_that_only_a_replica_still_has(space, monkeypatch):
    (shared := space.dictionary("shared")).update(gone=1, kept=2)
    records = space._run(store_of(space).bucket.page(str(Key()), 0))
    del shared["gone"]
    until(lambda: len(leftovers(space)) == 1)
    monkeypatch.setattr(Link, "clustered", True)
    show_once(monkeypatch, records)
    assert shared.copy() == {"kept": 2}


def test_a_client_that_an_old_census_shows_as_gone_keeps_what_it_holds(space, other, monkeypatch):
    space.write(Doc(n=1))
    keeper, client = store_of(other), store_of(space).committer.client

    async def old_census():
        return Census(keeper.now(), {client: Receipt(alive_until=keeper.now() - 3600)})

    with space.transaction() as transaction:
        transaction.take(Doc)
        monkeypatch.setattr(keeper, "census", old_census)
        other._run(Sweeper(keeper).sweep())
        assert other._run(keeper.bucket.last(f"r.{client}")).data


def test_a_deposed_leader_that_has_no_recent_id_makes_none_be_forgotten(space, other, monkeypatch):
    space.write(Doc(n=1), id="once")
    bucket = store_of(other).bucket
    other._run(bucket.info())
    monkeypatch.setattr(bucket, "_ask_leader", lambda _: asyncio.sleep(0))
    other._run(bucket.purge_older("i.*", bucket.now() - 3600))
    space.write(Doc(n=1), id="once")
    assert space.count(Doc) == 1


def test_a_refused_commit_leaves_none_of_its_chunks(space):
    for _ in range(3):
        space.write({"text": "x" * 600_000}, kind="Large", id="same")
    until(lambda: sum(key.startswith("b.") for key in all_keys(space)) == 3)


def test_a_sweep_erases_a_marker_though_purges_are_lost(space, other, monkeypatch):
    publish, lost = Link.publish, []

    async def lose_two_purges(link, subject, *message, **options):
        if ".STREAM.PURGE." in subject and len(lost) < 2:
            return lost.append(subject)
        return await publish(link, subject, *message, **options)

    monkeypatch.setattr(Link, "publish", lose_two_purges)
    space.write(Doc(n=1))
    space.take(Doc)
    assert leftovers(space)
    other._run(store_of(other).bucket.info())
    other._run(Sweeper(store_of(other)).sweep())
    assert len(lost) == 2
    assert not leftovers(space)
