"""Datasets, and the examples that use them."""

import asyncio
import itertools
import operator
import subprocess
import sys
import sysconfig
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import ROOT, TESTS, leftovers, until
from tuplegrid import AsyncSpace, Entry, GridExecutor, Invalid, Template
from tuplegrid_space.compute import progress

EXAMPLES = ROOT / "examples/datasets"
STDLIB = Path(sysconfig.get_path("stdlib"))


class Reading(Entry):
    sensor: str
    value: int


@pytest.mark.parametrize("size", [0, 1, 7, 30_000])
@pytest.mark.parametrize("source", [range, lambda size: list(range(size))])
def test_actions_equal_plain_python(compute, source, size):
    odd_squares = [n * n for n in range(size) if n % 2]
    dataset = compute.dataset(source(size)).map(lambda n: n * n).filter(lambda n: n % 2)
    assert dataset.collect() == list(dataset) == odd_squares
    assert (dataset.count(), dataset.sum()) == (len(odd_squares), sum(odd_squares))
    assert dataset.take(5) == odd_squares[:5]
    assert dataset.map(str).reduce(operator.add, default="") == "".join(map(str, odd_squares))
    assert dataset.fold(lambda seen, n: seen.append(n) or seen, operator.add, []) == odd_squares
    assert dataset.flat_map(lambda n: [n, n]).map_partitions(lambda part: [len(list(part))]).sum() == 2 * (
        size // 2
    )
    until(lambda: leftovers(compute) == [])


def test_equal_keys_meet_whatever_their_type(compute):
    keys = ["a", b"a", 1, 1.0, True, None, ("a", 2), frozenset("xyz"), Path("p"), "\udc80", -(2**70)] * 300
    dataset = compute.dataset(keys)
    assert len(pairs := dataset.frequencies().collect()) == 9 and dict(pairs) == Counter(keys)
    assert dict(dataset.map(lambda key: (key, 1)).reduce_by_key(operator.add)) == Counter(keys)
    groups = compute.dataset(range(5000)).group_by(lambda n: str(n % 7))
    assert dict(groups) == {str(rest): list(range(rest, 5000, 7)) for rest in range(7)}
    assert dict(groups.map(lambda group: len(group[1])).frequencies()) == {715: 2, 714: 5}


def test_take_ends_on_an_endless_source(compute):
    assert compute.dataset(itertools.count()).filter(lambda n: n > 500).take(2) == [501, 502]
    until(lambda: leftovers(compute) == [])


def test_it_reads_from_the_space_and_writes_into_it(compute):
    readings = compute.dataset(range(1000)).map(lambda n: Reading(sensor="ab"[n % 2], value=n))
    assert readings.write() == 1000
    assert compute.dataset(Reading.where(sensor="a")).map(lambda r: r.value).sum() == sum(range(0, 1000, 2))
    assert compute.dataset(Template.of("Reading")).write(kind="Reading") == 1000
    with pytest.raises(ZeroDivisionError):
        compute.dataset(range(1000)).map(lambda n: {"n": 1 / (999 - n)}).write(kind="Reading")
    assert compute.clear(Reading) == 2000


def test_files_give_their_lines_however_they_were_saved(compute, tmp_path):
    lines = [f"línea {n} \u2028\x0c" if n % 9 else "" for n in range(1, 20_000)]
    saved = [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\r\n"), ("utf-8", "\r", "\r")]
    for number, (encoding, end, last) in enumerate(saved):
        (tmp_path / f"{number}.txt").write_bytes((end.join(lines) + last).encode(encoding))
    (tmp_path / "empty.txt").touch()
    assert compute.dataset(files=f"{tmp_path}/**/*.txt").collect() == lines * 3
    (tmp_path / "old[1]").write_bytes("caf\xe9\n".encode("cp1252"))
    with pytest.raises(Invalid, match=r"old\[1\] cannot be read as utf-8"):
        compute.dataset(files=tmp_path / "old[1]").count()
    assert compute.dataset(files=tmp_path / "old[1]", encoding="cp1252").collect() == ["café"]


def test_what_cannot_work_is_refused_before_any_work_starts(compute, space):
    lock, done = threading.Lock(), compute.status().pipelines[0].stages[0].done
    with pytest.raises(Invalid, match=r"cannot be sent to the grid: cannot pickle '_thread\.lock'"):
        compute.dataset(range(9)).frequencies().map(lambda n: lock).count()
    with pytest.raises(Invalid, match="an item of the dataset cannot be sent"):
        compute.dataset([lock]).count()
    with pytest.raises(Invalid, match="no file matches"):
        compute.dataset(files="absent/*.txt")
    with pytest.raises(Invalid, match="a path goes in `files`"):
        compute.dataset("book.txt")
    with pytest.raises(Invalid, match="no stage in the space"):
        space.dataset([1]).count()
    assert compute.status().pipelines[0].stages[0].done == done
    once = compute.dataset(iter([1, 2]))
    assert once.count() == 2
    with pytest.raises(Invalid, match="used up"):
        once.count()


def test_a_failure_comes_back_as_itself_and_leaves_nothing(compute):
    with pytest.raises(KeyError) as failure:
        compute.dataset(range(1000)).map(lambda n: {}[n] if n == 70 else n).frequencies().count()
    assert "lambda" in str(failure.value.__cause__)
    with pytest.raises(RuntimeError, match="StopIteration"):
        compute.dataset(range(1000)).map(lambda n: next(iter(()))).count()
    until(lambda: leftovers(compute) == [])


def test_other_workers_do_the_rest_while_one_partition_is_slow(compute, tmp_path, capfd, monkeypatch):
    def wait_for_the_others(n):
        (tmp_path / str(n)).touch()
        while n == 0 and len(list(tmp_path.iterdir())) < 20:
            time.sleep(0.01)

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert compute.dataset(range(20)).map(wait_for_the_others).count() == 20
    assert "partitions done" in capfd.readouterr().err


@pytest.mark.parametrize("handler", ["sum_of_squares", "sum_of_squares_async"])
@pytest.mark.parametrize("others", [[], [{"execute": {}}]])
def test_a_handler_on_one_slot_can_use_a_dataset(grid, handler, others):
    grid.run({"handler": handler}, *others)
    assert grid.results([{"n": 1000}]) == [{"n": sum(n * n for n in range(1000))}]
    assert not others or grid.stage(1).done


def test_code_on_the_only_slot_that_runs_code_can_use_a_dataset(grid):
    grid.run({"execute": {}})
    space = grid.space
    with GridExecutor(space) as pool:
        assert pool.submit(lambda: space.dataset(range(100)).sum()).result(60) == 4950


async def test_an_async_space_has_datasets(grid):
    grid.run({"execute": {}})
    async with AsyncSpace.connect(grid.space.name, grid.url) as space:
        assert await space.dataset(range(100)).map(abs).reduce(max) == 99
        assert [n async for n in space.dataset(range(100))] == list(range(100))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(space.dataset(itertools.count()).count(), 0.5)
        await asyncio.to_thread(until, lambda: grid.space.count(Template.of()) == 0)


async def test_closing_a_space_removes_what_its_unfinished_datasets_have_on_the_grid(grid):
    grid.run({"execute": {}})
    async with AsyncSpace.connect(grid.space.name, grid.url) as space:
        items = aiter(space.dataset(itertools.count()))
        assert await anext(items) == 0
    assert grid.space.count(Template.of()) == 0


KILLED = """
import os, sys, tuplegrid, tuplegrid_space.compute.master
tuplegrid_space.compute.master.LEASE_SECONDS = 2
for _ in tuplegrid.Space.connect(*sys.argv[1:]).dataset(range(10**7)):
    os._exit(0)
"""


def test_what_a_killed_master_leaves_is_removed(grid):
    grid.run({"execute": {}})
    subprocess.run([sys.executable, "-c", KILLED, grid.space.name, grid.url], check=True, cwd=TESTS)
    assert leftovers(grid.space)
    until(lambda: grid.space.count(Template.of()) == 0 and leftovers(grid.space) == [])


def test_the_word_count_equals_a_counter_while_workers_are_killed(grid, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from word_count import count_words

    files = sorted(STDLIB.glob("*.py"))
    grid.define({"execute": {}})
    with ThreadPoolExecutor() as threads:
        counting = threads.submit(count_words, grid.space, files)
        interrupted = 0
        for _ in range(3):
            done, worker = grid.stage().done, grid.start(ready=False)
            until(lambda done=done: grid.stage().done > done or counting.done(), every=0.002)
            worker.kill()
            interrupted += not counting.done()
        assert interrupted
        grid.start()
        assert counting.result(120) == Counter(word for file in files for word in file.read_text().split())


def test_the_file_size_and_matrix_examples_are_right():
    def run(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=EXAMPLES, text=True)

    sizes = [path.stat().st_size for path in (STDLIB / "email").rglob("*.py")]
    assert int(run("file_size.py", STDLIB / "email", ".py")) == sum(sizes)
    assert "equals NumPy's" in run("matrix_product.py", "2100")


def test_a_grid_that_is_left_open_lets_python_exit():
    program = (
        "from tuplegrid.testing import *; grid = local_grid();"
        " print(grid.__enter__().dataset([7], progress=False).sum())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("7\n", "")
