"""What earlier versions stored opens whole. `python tests/test_stores.py` stores the present format, once."""

import shutil
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from handlers import Doc, Pdf
from support import TESTS, Grid, leftovers, numbers, sorted_numbers, until
from tuplegrid import Template
from tuplegrid.server.embedded import EmbeddedServer
from tuplegrid.server.state import StateFolder
from tuplegrid_space.backup import back_up
from tuplegrid_space.catalog import FORMAT
from tuplegrid_space.restore import restore

STORES = TESTS / "stores"
CENTURY = 100 * 365 * 86400
LARGE = {"text": "large " * 200_000}
MATRIX = np.arange(1200).reshape(2, 600)
STAGES = [
    {"handler": "obey", "write": {"broadcast": True}, "concurrency": 2},
    {"handler": "running_count", "stateBy": "key", "take": {"from": ["s0"]}},
    {"handler": "total", "gather": {}, "take": {"from": ["s0"]}},
]


@contextmanager
def grid_in(folder, backup=None):
    with StateFolder(folder / "state") as state, EmbeddedServer(state) as server:
        if backup:
            restore(server.url, backup)
        grid = Grid(server.url, folder, name="stored")
        try:
            yield grid
        finally:
            grid.close()


def fill(grid):
    """A job in mid-flight, with entries in every state, and some of everything else."""
    space = grid.space
    space.write_many([Doc(n=1), Pdf(n=2, status="é.*", pages=3)])
    space.write(Doc(n=3), id="once", lease=CENTURY)
    space.write(Doc(n=4), delay=CENTURY)
    space.write(LARGE, kind="Large")
    space.dictionary("settings").update({("a", 1): [None], "b": 2.5})
    space.matrix("matrix", MATRIX)
    with space.stream("stream").open("wb") as file:
        file.write(bytes(range(256)))
    workers = grid.run(*STAGES)
    assert grid.submit([{"n": -1, "key": 0}]).wait(60)
    workers[1].process.terminate()
    workers[1].wait()
    entries = [entry | {"key": entry["n"] % 2} for entry in numbers(10)]
    entries[8]["mend"] = entries[9]["gated"] = True
    space.dictionary("jobs")["unfinished"] = grid.submit(entries).id
    until(
        lambda: (
            grid.stage(2).gathered == 8
            and grid.stage(0).dead
            and any(".held." in k for k in leftovers(space))
        )
    )


@pytest.mark.parametrize("file", sorted(STORES.iterdir()), ids=lambda file: file.name)
def test_it_opens_whole_and_its_job_finishes(file, tmp_path):
    if file.suffix != ".backup":
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path / "state", filter="data")
    with grid_in(tmp_path, file if file.suffix == ".backup" else None) as grid:
        space = grid.space
        space.write(Doc(n=5), id="once")
        assert sorted(space.contents(Doc), key=lambda doc: doc.n) == [
            Doc(n=1),
            Pdf(n=2, status="é.*", pages=3),
            Doc(n=3),
        ]
        assert space.read(Doc.where(status="é.*")).n == 2
        assert space.clear(Doc) == 4
        assert space.take(Template.of("Large")) == LARGE
        assert dict(space.dictionary("settings")) == {("a", 1): [None], "b": 2.5}
        assert space.dictionary("settings")["a", 1] == [None]
        np.testing.assert_array_equal(space.matrix("matrix"), MATRIX, strict=True)
        assert space.stream("stream").open().read() == bytes(range(256))
        assert grid.stage(0).done == 9

        job = space.job(space.dictionary("jobs")["unfinished"])
        assert [letter.entry["n"] for letter in job.dead_letters()] == [8]
        space.dead.retry()
        grid.open_gate()
        grid.run(*STAGES)
        results = list(job.results(timeout=60))
        assert [result for result in results if result["key"] is None] == [
            {"key": None, "count": 10, "n": 45}
        ]
        assert sorted_numbers(results) == [*range(10), 45]
        assert dict(space.dictionary("test/s1")) == {0: {"count": 6}, 1: {"count": 5}}


def test_the_present_format_is_among_them():
    assert {f"format-{FORMAT}.backup", f"format-{FORMAT}.tar.gz"} <= {file.name for file in STORES.iterdir()}


if __name__ == "__main__":
    if (backup := STORES / f"format-{FORMAT}.backup").exists():
        sys.exit(f"{backup} exists, and must never change")
    with tempfile.TemporaryDirectory() as name:
        with grid_in(folder := Path(name)) as grid:
            fill(grid)
            back_up(grid.url, "stored", backup)
        shutil.make_archive(STORES / f"format-{FORMAT}", "gztar", folder / "state", "jetstream")
