"""Workers and servers that are killed, frozen, stopped or slow."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import is_gone, numbers, sorted_numbers, until
from tuplegrid_space.census import LEASE


@pytest.mark.parametrize(
    "stage",
    [{"params": {"sleep": 0.001}}, {"params": {"sleep": 0.06}, "concurrency": 50}],
    ids=["packed", "single"],
)
def test_each_result_appears_once_while_workers_and_the_server_are_killed(own_server, grid, stage):
    chance, count = random.Random(7), 6000
    workers = grid.run({"handler": "obey", **stage}, {"handler": "same_async"}, watermarks={"high": 2000})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(grid.results, numbers(count))
        for handled in sorted(chance.sample(range(count), 12)):
            until(lambda handled=handled: running.done() or grid.stage().done >= handled, timeout=120)
            if (victim := chance.randrange(3)) == 2:
                own_server.child.kill()
            else:
                workers[victim].kill()
                workers[victim] = grid.start(victim)
        assert sorted_numbers(running.result()) == list(range(count))
    assert [(stage.depth, stage.done) for stage in grid.status().pipelines[0].stages] == [(0, count)] * 2


def test_a_handler_that_holds_the_gil_for_several_leases_runs_once(grid):
    grid.run({"handler": "obey"})
    grid.start()
    grid.results(numbers(500))  # so that the long one comes in a pack, to a stage known as quick
    entries = [{"n": n} for n in range(1000, 1010)]
    entries[5] |= {"do": "hold the GIL", "seconds": int(2.5 * LEASE)}
    assert len(grid.results(entries)) == 10
    assert [call["n"] for call in grid.calls()[500:]].count(1005) == 1
    assert len(grid.calls()) == 510


def test_a_dead_workers_entries_run_elsewhere_within_15_seconds_with_their_attempts(grid):
    (doomed,) = grid.run({"handler": "obey", "concurrency": 3})
    job = grid.submit([{"n": n, "gated": True} for n in range(3)])
    until(lambda: len(grid.calls()) == 3)
    runner = psutil.Process(grid.calls()[0]["pid"])
    grid.start()
    doomed.process.kill()
    until(lambda: len(grid.calls(attempt=1)) == 6, timeout=15)
    assert is_gone(runner)
    grid.open_gate()
    assert sorted_numbers(job.results()) == [0, 1, 2]


def test_a_frozen_worker_that_wakes_up_doubles_nothing(grid):
    (frozen,) = grid.run({"handler": "obey"})
    job = grid.submit({"n": 0, "gated": True})
    until(grid.calls)
    frozen.process.send_signal(signal.SIGSTOP)
    grid.open_gate()
    substitute = grid.start()
    assert job.wait(30)
    frozen.process.send_signal(signal.SIGCONT)
    substitute.process.terminate()
    substitute.wait()
    assert sorted_numbers(grid.results({"n": 1})) == [1]
    assert (len(grid.calls(n=0)), sorted_numbers(job.results()), grid.stage().done) == (2, [0], 2)


@pytest.mark.parametrize(
    ("handler", "stuck"),
    [
        ("obey", {"sleep": 100}),
        ("obey", {"do": "hold the GIL", "seconds": 100}),
        ("obey", {"sleep": 5, "large": True}),
        ("obey_async", {"sleep": 100}),
        ("obey_async", {"block": 100}),
    ],
)
def test_a_timeout_stops_the_handler(grid, handler, stuck):
    grid.run({"handler": handler, "timeout": "500ms", "concurrency": 2, "retry": {"attempts": 1}})
    (letter,) = grid.failures([{"n": 0, "text": "x" * 600_000 * ("large" in stuck), **stuck}, {"n": 1}])
    assert letter.id == grid.calls(n=0)[0]["id"]
    assert letter.error == "TimeoutError: the handler was stopped at its timeout of 0.5 s"
    if handler == "obey":
        assert not psutil.pid_exists(grid.calls(n=0)[0]["pid"])
    assert len(grid.results(numbers(5))) == 5
    assert not grid.calls(woke=True)


@pytest.mark.parametrize("concurrency", [1, 8])
def test_an_entry_that_kills_its_process_is_the_only_one_blamed(grid, concurrency):
    grid.run({"handler": "obey", "concurrency": concurrency, "retry": {"attempts": 2, "backoff": "10ms"}})
    grid.results(numbers(100))
    entries = [{"n": n, "sleep": 0.05 * (concurrency > 1)} for n in range(100, 140)]
    entries[20]["do"] = "segfault"
    (letter,) = grid.failures(entries)
    assert (letter.entry["n"], letter.attempts) == (120, 2)
    assert "SIGSEGV" in letter.error
    assert {call["n"] for call in grid.calls(attempt=2)} == {120}


def test_an_entry_that_kills_the_whole_worker_is_the_only_one_blamed(grid):
    (worker,) = grid.run({"handler": "obey", "concurrency": 3, "retry": {"attempts": 1}})
    job = grid.submit(
        [{"n": 0, "sleep": 0.5}, {"n": 1, "sleep": 0.1, "do": "kill worker"}, {"n": 2, "sleep": 0.5}]
    )
    while not job.wait(0.1):
        if worker.process.poll() is not None:
            worker = grid.start(ready=False)
    (letter,) = job.dead_letters()
    assert letter.entry["n"] == 1
    assert "died while it ran this entry alone" in letter.error


@pytest.mark.parametrize(
    ("replicas", "concurrency", "handler"), [(1, 8, "obey"), (2, 4, "obey_async"), (4, 2, "obey")]
)
@pytest.mark.parametrize("was_quick", [False, True])
def test_eight_long_entries_all_start_on_eight_free_slots(grid, replicas, concurrency, handler, was_quick):
    grid.define({"handler": handler, "concurrency": concurrency})
    for _ in range(replicas):
        grid.start()
    grid.results(numbers(2000 * was_quick))
    grid.submit([{"n": -n, "gated": True} for n in range(1, 9)])
    until(lambda: grid.stage().running == 8 and len(grid.calls()) == 2000 * was_quick + 8, timeout=10)


def test_the_rest_of_a_pack_moves_on_past_a_slow_entry(grid):
    grid.run({"handler": "obey", "concurrency": 2})
    grid.results(numbers(1000))
    grid.submit([{"n": n, "gated": n == 1050} for n in range(1000, 1100)])
    until(lambda: grid.stage().done == 1099, timeout=10)
    assert sorted_numbers(grid.calls()) == list(range(1100))


def test_sigterm_stops_taking_finishes_commits_and_exits(grid):
    (worker,) = grid.run({"handler": "obey", "concurrency": 2})
    grid.submit([{"n": n, "gated": True} for n in range(6)])
    until(lambda: len(grid.calls()) == 2)
    os.killpg(os.getpgid(worker.process.pid), signal.SIGTERM)
    until(lambda: grid.stage().reports[0].draining)
    grid.open_gate()
    assert worker.wait() == 0
    assert (len(grid.calls()), grid.stage().done, grid.stage().depth, grid.stage().replicas) == (2, 2, 4, 0)


def test_an_entry_cut_off_by_the_grace_period_keeps_its_attempt(grid):
    grid.define({"handler": "obey", "retry": {"attempts": 1}})
    worker = grid.start(TUPLEGRID_GRACE="6")
    job = grid.submit({"n": 0, "gated": True})
    until(grid.calls)
    worker.process.terminate()
    assert worker.wait() == 0
    grid.open_gate()
    grid.start()
    assert len(list(job.results())) == 1
    assert len(grid.calls(attempt=1)) == 2


def test_workers_go_on_after_the_server_was_away_for_longer_than_a_lease(own_server, grid):
    grid.run({"handler": "obey"})
    grid.start()
    job = grid.submit({"n": 0, "gated": True})
    until(lambda: grid.stage().longest)
    with own_server._changing:  # keeps it from coming back
        own_server.child.kill()
        away_since = grid.space._inner.store.now()
        until(lambda: grid.space._inner.store.now() > away_since + LEASE + 2)
    assert sorted_numbers(grid.results(numbers(101)[1:])) == list(range(1, 101))
    grid.open_gate()
    assert len(list(job.results())) == len(grid.calls(n=0)) == 1
