"""A backup is one moment of a space, and comes back whole or not at all."""

import asyncio
import gzip
import json
import os
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from support import Grid, all_keys, leftovers, numbers, sorted_numbers, store_of, until
from tuplegrid import AsyncSpace, Invalid, Space, Template, Unavailable
from tuplegrid.server.binary import find_server
from tuplegrid_space.backup import back_up
from tuplegrid_space.blobs import PENDING
from tuplegrid_space.bucket import Bucket
from tuplegrid_space.restore import restore
from tuplegrid_worker.tether import Tethered


@contextmanager
def servers(folder, count, **jetstream):
    """Yields their URL once they can hold a space."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2 * count)]
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    clients, routes = addresses[:count], addresses[count:]
    with ExitStack() as stack:
        for n in range(count):
            config = {
                "server_name": f"n{n}",
                "listen": clients[n],
                "jetstream": {"store_dir": f"n{n}", **jetstream},
            }
            if count > 1:
                config["cluster"] = {
                    "name": "c",
                    "listen": routes[n],
                    "routes": [f"nats://{r}" for r in routes],
                }
            (folder / f"n{n}.conf").write_text(json.dumps(config, indent=1))
            server = Tethered([find_server(), "--config", f"n{n}.conf", "--log", f"n{n}.log"], cwd=folder)
            stack.callback(server.wait)
            stack.callback(server.kill)

        def is_ready():
            with suppress(Unavailable), Space.connect("probe", ",".join(clients)):
                return True

        until(is_ready)
        yield ",".join(clients)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with servers(tmp_path_factory.mktemp("three"), 3) as url:
        yield url


@pytest.fixture
def file(tmp_path):
    return tmp_path / "space.backup"


def messages(space):
    """The catalog aside, which a restore stores last."""
    bucket = store_of(space).bucket
    latest = [space._run(bucket.last(key)) for key in all_keys(space) if key != "catalog"]
    return [(key, data) for key, _, data in sorted(latest, key=lambda record: record.seq) if data]


def delete(space):
    space._run(store_of(space).bucket.destroy())


def is_being_uploaded(space, key):
    """Such a blob is left to the sweeper."""
    return space._run(store_of(space).bucket.last(f"{key.rpartition('.')[0]}.ref")).data == PENDING


def noise(size):
    return {"text": os.urandom(size // 2).hex()}


def test_a_space_goes_from_one_server_to_three_and_back_in_its_order(url, space, three, shell):
    large = noise(3_000_000)
    space.write(large, kind="Large")
    space.write_many(numbers(1000), kind="N")
    space.take_many(Template.of("N"), 300)
    before = messages(space)
    shell(f"backup {space.name} one.backup", TUPLEGRID_URL=url)
    assert (shell.folder / "one.backup").stat().st_mode & 0o777 == 0o600
    assert f"restored {space.name}" in shell("restore one.backup", TUPLEGRID_URL=three).stderr
    with Space.connect(space.name, three) as copy:
        assert messages(copy) == before
        assert copy._run(store_of(copy).bucket.info())["config"]["num_replicas"] == 3
        assert len(copy.take_many(Template.of("N"), 200)) == 200
        before = messages(copy)
        shell(f"backup {space.name} three.backup", TUPLEGRID_URL=three)
    shell("restore three.backup --state new")
    shell(f"backup {space.name} one.backup --state new")
    delete(space)
    restore(url, shell.folder / "one.backup")
    with Space.connect(space.name, url) as copy:
        assert messages(copy) == before
        assert copy.count(Template.of("N")) == 500
        assert copy.take(Template.of("Large")) == large


async def test_clients_that_make_a_space_at_once_on_a_cluster_all_get_it(three):
    for name in ("first", "second", "third"):
        clients = await asyncio.gather(*(AsyncSpace.connect(name, three).open() for _ in range(9)))
        await asyncio.gather(*(client.write({}, kind="N") for client in clients))
        assert await clients[0].count(Template.of("N")) == 9
        await asyncio.gather(*(client.close() for client in clients))


def test_a_job_goes_on_from_the_middle(grid, three, file, tmp_path):
    stages = [{"handler": "same"}, {"handler": "obey", "concurrency": 4, "retry": {"attempts": 1}}]
    grid.run(*stages)
    job = grid.submit([{"n": -1, "do": "reject"}, *numbers(100), {"n": 100, "gated": True}])
    until(lambda: grid.stage(1).dead == 1 and any(".held." in key for key in all_keys(grid.space)))
    until(lambda: grid.calls(n=100))
    back_up(grid.url, grid.space.name, file)
    restore(three, file)
    elsewhere = Grid(three, tmp_path, grid.space.name)
    try:
        elsewhere.open_gate()
        elsewhere.run(*stages)
        resumed = elsewhere.space.job(job.id)
        assert resumed.wait(90)
        assert [letter.entry["n"] for letter in resumed.dead_letters()] == [-1]
        elsewhere.space.dead.drop()
        assert sorted_numbers(resumed.results()) == list(range(101))
    finally:
        elsewhere.close()


@pytest.mark.parametrize("server", ["url", "three"])
def test_entries_that_move_during_a_backup_are_in_it_once(request, server, file, monkeypatch):
    url, done, page = request.getfixturevalue(server), threading.Event(), Bucket.page

    def shuffle(space):
        moves = 0
        while not done.is_set():
            with space.transaction() as transaction:
                transaction.write(transaction.take(Template.of("N")), kind="N")
            moves += 1
        return moves

    monkeypatch.setattr(Bucket, "page", lambda self, pattern, after, limit=2: page(self, pattern, after, 2))
    with Space.connect("moving", url) as space, ThreadPoolExecutor() as threads:
        for entry in numbers(200):
            space.write(entry | noise(600_000 if entry["n"] % 50 == 0 else 0), kind="N")
        movers = [threads.submit(shuffle, space) for _ in range(3)]
        try:
            back_up(url, space.name, file)
        finally:
            done.set()
        assert all(mover.result() for mover in movers)
        delete(space)
    restore(url, file)
    with Space.connect("moving", url) as space:
        until(lambda: sum(space._run(store_of(space).census()).cells.values()) == 200)
        assert sorted(space.take(Template.of("N"), timeout=60)["n"] for _ in range(200)) == list(range(200))
        until(lambda: all(is_being_uploaded(space, key) for key in leftovers(space)))


def test_a_backup_that_misses_a_commit_writes_nothing(url, space, file, monkeypatch):
    listening, page = Bucket.listening, Bucket.page

    async def page_after_a_commit(self, *arguments):
        await asyncio.to_thread(space.write, {"n": 1}, kind="N")
        return await page(self, *arguments)

    def deaf_to_entries(self, patterns, receive, missed):
        return listening(self, patterns, lambda r, new: r.key.startswith("e.") or receive(r, new), missed)

    monkeypatch.setattr(Bucket, "page", page_after_a_commit)
    monkeypatch.setattr(Bucket, "listening", deaf_to_entries)
    file.write_text("the last one")
    with pytest.raises(Unavailable, match="nothing was written"):
        back_up(url, space.name, file)
    assert [each.read_text() for each in file.parent.iterdir()] == ["the last one"]


def test_memory_does_not_grow_with_the_space(url, space, file):
    for _ in range(10):
        space.write_many([noise(100_000) for _ in range(60)], kind="N")
    tracemalloc.start()
    try:
        back_up(url, space.name, file)
        delete(space)
        assert restore(url, file).size > 60e6
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()


DAMAGE = {
    "cut short": lambda data: data[:-1],
    "is cut short": lambda data: data[: len(data) // 2],
    "damaged": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "not a tuplegrid backup": lambda _: gzip.compress(b'{"n": 1}\n'),
    "is not a tuplegrid backup": lambda _: b"n\n1\n",
    "or is not a tuplegrid backup": lambda _: b"",
    "in format 2": lambda data: gzip.compress(gzip.decompress(data).replace(b'"format":1', b'"format":2')),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_bad_file_is_refused_before_any_server_is_asked(url, space, file, complaint):
    space.write(noise(100_000), kind="N")
    back_up(url, space.name, file)
    file.write_bytes(DAMAGE[complaint](file.read_bytes()))
    with pytest.raises(Invalid, match=complaint):
        restore("no URL at all:", file)


def test_mistakes_change_nothing(url, space, shell):
    shell.env["TUPLEGRID_URL"] = url
    shell(f"backup {space.name} empty.backup")
    space.write({"n": 1}, kind="N")
    for command, complaint in {
        "restore empty.backup": "exists; delete it first",
        "restore missing": "cannot read missing",
        "backup nonesuch empty.backup": "no space named",
        f"backup {space.name} .": "not a regular file",
        f"backup {space.name} missing/file": "cannot write missing/file",
    }.items():
        assert complaint in shell(command, status=2).stderr
    assert space.count(Template.of("N")) == 1
    assert os.listdir(shell.folder) == ["empty.backup"]  # noqa: PTH208


def test_a_server_without_room_is_left_as_it_was(url, space, file, shell):
    space.write(noise(5_000_000), kind="N")
    back_up(url, space.name, file)
    with servers(shell.folder, 1, max_file_store=2_000_000) as small:
        assert "insufficient" in shell(f"restore {file}", status=3, TUPLEGRID_URL=small).stderr
        assert space.name not in shell("status --json", TUPLEGRID_URL=small).stdout


def test_what_a_killed_restore_leaves_is_refused_and_then_replaced(url, space, file, monkeypatch):
    space.write(entry := noise(2_000_000), kind="N")
    back_up(url, space.name, file)
    delete(space)

    def cut_short(values):
        yield [next(value for value in values if value.key != "catalog")]
        raise Unavailable

    with monkeypatch.context() as patch:
        patch.setattr("tuplegrid_space.restore._batches", cut_short)
        patch.setattr(Bucket, "destroy", lambda _: asyncio.sleep(0))
        with pytest.raises(Unavailable):
            restore(url, file)
    with pytest.raises(Unavailable, match="half-restored"):
        Space.connect(space.name, url)
    restore(url, file)
    with Space.connect(space.name, url) as copy:
        assert copy.take(Template.of("N")) == entry
