import asyncio
import ctypes
import subprocess
import sys
import time
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    ThreadPoolExecutor,
    as_completed,
    wait,
)
from functools import partial

import pytest

from support import ROOT, TESTS, leftovers, until
from tuplegrid import Entry, GridExecutor, Invalid, Space, TaskFailed, Template


class Square(Entry):
    """The workers of `local_grid` cannot import this module."""

    side: int = 2

    def execute(self):
        return Square(side=double(self.side))


def double(n):
    return 2 * n


class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def refuse():
    raise Refusal(4, "no")


def fail(message):
    raise KeyError(message)


def test_it_is_an_executor(compute):
    with GridExecutor(compute) as pool:
        assert isinstance(pool, Executor)
        assert pool.submit(pow, 2, exp=10).result() == 1024
        assert list(pool.map(divmod, range(5000), [7] * 5000)) == [divmod(n, 7) for n in range(5000)]
        assert sorted(f.result() for f in as_completed(pool.submit(double, n) for n in range(50))) == list(
            range(0, 100, 2)
        )
        assert pool.submit(len, b"x" * 3_000_000).result() == 3_000_000
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    until(lambda: leftovers(compute) == [])


async def test_it_serves_run_in_executor(compute):
    with GridExecutor(compute) as pool:
        assert await asyncio.get_running_loop().run_in_executor(pool, double, 4) == 8


def test_lambdas_local_modules_and_entries_with_their_own_code_run_where_they_were_never_installed(compute):
    offset = 5
    with GridExecutor(compute) as pool:
        assert pool.submit(lambda n: double(n) + offset, 1).result() == 7
        assert pool.submit(Square().execute).result() == Square(side=4)


def test_a_remote_exception_comes_back_with_its_traceback(compute):
    with GridExecutor(compute) as pool:
        error = pool.submit(fail, "lost").exception()
        assert (type(error), error.args) == (KeyError, ("lost",))
        refusal = pool.submit(refuse).exception()
        assert (type(refusal), str(refusal), refusal.code) == (Refusal, "4: no", 4)
        assert "in fail" in str(error.__cause__)
        assert "cannot pickle" in str(pool.submit(lambda: (n for n in ())).exception())
        assert "cannot pickle" in str(pool.submit(list, (n for n in ())).exception())


def test_each_master_gets_its_own_results_and_its_own_account(compute):
    def master(name):
        with GridExecutor(compute, submitter=name) as pool:
            return {
                future.result()[0]
                for future in [pool.submit(lambda: (name, sum(range(50_000)))) for _ in range(30)]
            }

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(master, "abc")) == [{"a"}, {"b"}, {"c"}]
    usage = compute.status().usage["b"]
    assert usage.tasks == 30
    assert usage.cpu_seconds > 0


def wait_for_gate(folder):
    while not (folder / "gate").exists():
        time.sleep(0.01)


def test_a_call_that_waits_can_be_cancelled_and_one_that_runs_cannot(grid):
    grid.run({"execute": {}})
    with GridExecutor(grid.space) as pool:
        running = pool.submit(wait_for_gate, grid.folder)
        until(lambda: grid.stage().longest)
        waiting = [pool.submit((grid.folder / "ran").touch) for _ in range(10)]
        until(lambda: grid.stage().depth == 11)
        assert (running.cancel(), waiting[3].cancel()) == (False, True)
        assert wait([running, waiting[3]], return_when=FIRST_COMPLETED).done == {waiting[3]}
        pool.shutdown(wait=False, cancel_futures=True)
        grid.open_gate()
    assert running.result() is None
    assert all(future.cancelled() for future in waiting)
    assert not (grid.folder / "ran").exists()


def test_submitted_code_runs_under_time_and_memory_limits(grid):
    grid.run({"execute": {"memory": "256Mi"}, "timeout": "1s", "retry": {"attempts": 1}})
    with GridExecutor(grid.space) as pool:
        assert isinstance(pool.submit(bytearray, 2**30).exception(), MemoryError)
        for call, cause in [((time.sleep, 100), "timeout of 1 s"), ((ctypes.string_at, 0), "SIGSEGV")]:
            with pytest.raises(TaskFailed, match=cause):
                pool.submit(*call).result()
        assert pool.submit(abs, -1).result() == 1


def test_stages_choose_calls_by_template_and_only_those_that_opt_in_run_them(grid):
    grid.define(
        {"execute": {}, "take": {"kind": "Call", "where": {"size": "heavy"}}},
        {"execute": {}, "take": {"kind": "Call", "where": {"size": "light"}}},
    )
    grid.start(0)
    with pytest.raises(Invalid, match=r"no stage .* takes these calls"):
        GridExecutor(grid.space)
    with GridExecutor(grid.space, size="heavy") as pool:
        assert pool.submit(abs, -1).result() == 1
    assert (grid.stage(0).done, grid.stage(1).depth) == (1, 0)
    loaded = "import sys, tuplegrid.cli, tuplegrid_worker.worker, tuplegrid_worker.runner"
    loaded += "; sys.exit('tuplegrid_space.compute.shipping' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", loaded]) == 0


ABANDON = """
import os, sys, tuplegrid_space.compute.master
from tuplegrid import GridExecutor, Space, Template
tuplegrid_space.compute.master.LEASE_SECONDS = 2
space = Space.connect(*sys.argv[1:])
pool = GridExecutor(space)
for n in range(10):
    pool.submit(abs, n)
space.read(Template.of("Call", id=9), timeout=None)
os._exit(0)
"""


def test_what_an_abandoned_master_leaves_expires(grid):
    grid.define({"execute": {}})
    subprocess.run([sys.executable, "-c", ABANDON, grid.space.name, grid.url], check=True, cwd=TESTS)
    assert grid.stage().depth == 10
    until(lambda: grid.space.count(Template.of()) == 0)


def test_an_executor_that_loses_its_space_fails_its_futures(grid):
    grid.define({"execute": {}})
    with Space.connect(grid.space.name, grid.url) as space:
        future = GridExecutor(space).submit(abs, 1)
        until(lambda: grid.stage().depth)
    assert isinstance(future.exception(30), BrokenExecutor)


def test_two_masters_of_the_primes_example_answer_and_leave_the_space_empty(shell):
    example = ROOT / "examples/primes"
    shell.start(f"run {example}/pipeline.yaml")
    until(lambda: "serving" in shell.log())
    url = (shell.folder / ".tuplegrid/primes/url").read_text()

    def master(number):
        return subprocess.check_output(
            [sys.executable, example / "primes.py", str(number)], env={"TUPLEGRID_URL": url}, text=True
        )

    with ThreadPoolExecutor() as threads:
        composite, prime = threads.map(master, [1009 * 10_000_000_000_037, 1_000_000_000_039])
    assert (composite.split()[-1], prime.split()[-1]) == ("1009", "prime")
    with Space.connect("primes", url) as space:
        until(lambda: leftovers(space) == [])


def test_each_call_has_its_own_copy_of_a_methods_object_and_of_a_closure(compute):
    class Tally:
        total = 0

        def add(self, amount):
            self.total += amount
            return self.total

    def grow():
        seen.append(None)
        return len(seen)

    def extend(kept=[]):  # noqa: B006
        kept.append(None)
        return len(kept)

    tally, seen = Tally(), []
    with GridExecutor(compute) as pool:
        for call, first in [
            (partial(Tally.add, tally, 1), 1),
            (grow, 1),
            (extend, 1),
            (partial(tally.add, 2), 2),
        ]:
            assert [pool.submit(call).result() for _ in range(6)] == [first] * 6
        assert list(pool.map(tally.add, [3] * 6)) == [3] * 6
