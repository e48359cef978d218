"""A store that fills up refuses new work, and can still be drained."""

import itertools
from contextlib import suppress

import pytest

from support import numbers, sorted_numbers, store_of, until
from tuplegrid import Full, Space, Template
from tuplegrid.server.embedded import EmbeddedServer
from tuplegrid.server.state import StateFolder
from tuplegrid_space.link import Refused
from tuplegrid_space.messages import Write
from tuplegrid_space.outlet import input_kind

CAPACITY = 8 * 2**20
TEXT = "x" * 20_000
BALLAST = Template.of("Ballast")


@pytest.fixture
def own_server(tmp_path):
    with StateFolder(tmp_path / "server") as state, EmbeddedServer(state, CAPACITY) as server:
        yield server


def fill(space):
    """Returns how many entries there was room for."""
    count = 0
    with suppress(Full):
        while space.write({"text": TEXT}, kind="Ballast"):
            count += 1
    return count


def test_every_way_of_adding_work_is_refused_and_takes_make_room_again(own_server, grid):
    grid.define({"handler": "obey"})
    space, entry = grid.space, {"text": TEXT}
    count = fill(space)
    assert 0.6 < count * len(TEXT) / CAPACITY < 0.7

    def in_a_transaction():
        with space.transaction() as transaction:
            transaction.write(entry, kind="Ballast")

    with Space.connect("another", own_server.url) as another:
        for add in (
            lambda: space.write(entry, kind="Ballast", delay=60),
            lambda: space.write({"text": "x" * 600_000}, kind="Ballast"),
            lambda: space.write_many([entry], kind="Ballast"),
            lambda: grid.submit([entry]),
            lambda: another.write(entry, kind="Ballast"),
            in_a_transaction,
        ):
            with pytest.raises(Full, match=r"the store is full: .* 70% of its 8 MiB"):
                add()
    assert space.clear(BALLAST) == count
    space.write(entry, kind="Ballast")


def test_stages_and_results_drain_a_store_that_refused_a_submit(own_server, grid):
    grid.define({"handler": "obey"}, {"handler": "same_async"})
    with pytest.raises(Full) as full:
        grid.submit({"n": n, "text": TEXT} for n in itertools.count())
    grid.start(0), grid.start(1)
    assert full.value.accepted
    assert sorted_numbers(full.value.job.results(timeout=30)) == list(range(full.value.accepted))


def test_commits_that_write_more_than_they_take_leave_room_for_takes(own_server, grid):
    space = grid.space
    count = fill(space)
    with pytest.raises(Full, match="85%"):
        while True:
            with space.transaction() as transaction:
                transaction.write_many([transaction.take(BALLAST)] * 2, kind="Ballast")
            count += 1
    assert space.clear(BALLAST) == count


def test_a_shared_structure_cannot_fill_the_store(own_server, grid):
    texts = grid.space.dictionary("texts")
    with pytest.raises(Full, match="70%"):
        for key in itertools.count():
            texts[key] = TEXT
    texts.clear()
    texts[0] = TEXT


def test_a_worker_outlasts_a_server_that_refuses_every_write(own_server, grid, capfd):
    grid.define({"handler": "obey"})
    grid.space.write_many(
        numbers(10), kind=input_kind("test"), delay=2
    )  # its upkeep falls due while there is no room
    bucket = store_of(grid.space).bucket
    for size in (100_000, 1000, 1):
        with suppress(Refused):
            for n in itertools.count():
                grid.space._run(bucket.write([Write(f"x.{size}.{n}", b"x" * size)]))
    worker = grid.start(ready=False)
    until(lambda: "the store is full" in capfd.readouterr().err)
    grid.space._run(bucket.purge("x.>", bucket.seen, wait=True))
    until(lambda: grid.stage().done == 10 or worker.process.poll())
    assert worker.process.poll() is None
