"""A gather stage fires once for each job, with all that the job has upstream."""

import json
import random
import re

import pytest

from mining_example import MINING, TEXTS, check_report
from support import leftovers, numbers, sorted_numbers, store_of, until
from tuplegrid import Invalid, JobFailed
from tuplegrid_space.sweeper import Sweeper

GATHER = {"handler": "total", "gather": {}}
QUICKLY = {"retry": {"backoff": "10ms"}}


def total_of(numbers, key=None):
    return {"key": key, "count": len(numbers), "n": sum(numbers)}


@pytest.mark.parametrize("handler", ["total", "total_async"])
def test_it_fires_once_for_each_job_whatever_its_size(grid, handler):
    grid.run({"handler": "fan_out"}, GATHER | {"handler": handler}, watermarks={"high": 2})
    jobs = {size: grid.submit([{"n": size}]) for size in (0, 1, 2, 3, 5000)}
    for size, job in jobs.items():
        assert job.wait(60) and job.peek() == [total_of(range(size))]
        assert list(job.results(timeout=60)) == [total_of(range(size))]
    assert grid.results([]) == [total_of([])]
    with grid.space.transaction() as transaction:
        job = transaction.submit("test", numbers(3))
    assert list(job.results(timeout=60)) == [total_of([0, 0, 1])]
    until(lambda: leftovers(grid.space) == [])


def test_it_waits_for_an_oversized_commit_that_also_starts_a_job(grid):
    grid.run({"handler": "fan_out_and_submit"}, GATHER)
    assert grid.results([{}]) == [total_of(range(2000))]


def test_it_can_be_sealed_or_cancelled_from_a_shell_after_a_submit_that_failed(grid, shell):
    grid.run({"handler": "same"}, GATHER)
    submit = f"submit test --server {grid.url} --space {grid.space.name}"
    for option, printed in [("--seal", [total_of([5])]), ("--cancel", [])]:
        advice = shell(f"{submit} --input -", 2, stdin='{"n": 5}\n{"n": broken}\n').stderr
        assert option in advice
        job = re.search(r"--job \w+", advice)[0]
        assert list(map(json.loads, shell(f"{submit} {job} {option}").stdout.splitlines())) == printed
    until(lambda: leftovers(grid.space) == [])


def test_it_fires_once_for_a_million_members_through_retries_and_kills(grid):
    chance = random.Random(3)
    stages = [{"handler": "obey"} | QUICKLY, {"handler": "fan_out"}, GATHER | QUICKLY]
    stages[2]["params"] = {"fail": 1, "gated": True}
    workers = grid.run(*stages)
    job = grid.submit([{"n": 10_000, "fail": n % 3} for n in range(100)])
    for moment in sorted(chance.sample(range(900_000), 3)):
        until(lambda moment=moment: grid.stage(2).gathered > moment)
        workers[stage := chance.randrange(3)].kill()
        workers[stage] = grid.start(stage)
    until(lambda: grid.calls(stage="s2"), timeout=120)
    workers[2].kill()
    grid.open_gate()
    grid.start(2)
    assert list(job.results(timeout=120)) == [{"key": None, "count": 10**6, "n": 100 * sum(range(10_000))}]
    until(lambda: leftovers(grid.space) == [])


@pytest.mark.parametrize("handler", ["total", "total_async"])
def test_groups_run_one_by_one_and_a_later_gather_waits_for_them(grid, handler):
    by_code = {"handler": handler, "gather": {"by": "code"}, "write": {"broadcast": True}}
    grid.run({"handler": "same"}, by_code, {"handler": "same"}, GATHER | {"take": {"from": ["s1"]}})
    results = grid.results([{"n": n, "code": "abc"[n % 3]} for n in range(3000)])
    groups = [total_of(range(start, 3000, 3), "abc"[start]) for start in range(3)]
    assert sorted(results, key=lambda result: result["n"]) == [*groups, total_of([g["n"] for g in groups])]
    assert grid.results([]) == [total_of([])]


def test_it_waits_for_a_slow_entry_upstream_and_for_nothing_else(grid):
    other_branch = {"handler": "obey", "take": {"from": ["s0"]}, "params": {"gated": True}}
    grid.run({"handler": "obey", "write": {"broadcast": True}, "concurrency": 2}, GATHER, other_branch)
    job = grid.submit([{"n": 1}, {"n": 2, "sleep": 1}])
    results = job.results(timeout=60)
    assert next(results) == total_of([1, 2])
    grid.open_gate()
    assert sorted_numbers(results) == [1, 2]


@pytest.mark.parametrize("mended", [True, False])
def test_by_default_a_dead_letter_upstream_stops_it_until_that_is_settled(grid, mended):
    grid.run({"handler": "obey"}, GATHER)
    job = grid.submit([{"n": 1}, {"n": 2, "mend": True}])
    with pytest.raises(JobFailed):
        next(job.results(timeout=60))
    assert "dead letters upstream" in next(grid.space.dead.list(stage="s1")).error
    grid.open_gate()
    if not mended:
        grid.space.dead.drop(stage="s0")
    grid.space.dead.retry()
    assert list(grid.space.job(job.id).results(timeout=60)) == [total_of([1, 2] if mended else [1])]


def test_dropping_its_barrier_drops_its_members(grid):
    grid.run({"handler": "obey"}, GATHER)
    assert len(grid.failures([{"n": 1}, {"do": "reject"}])) == 2
    grid.space.dead.drop()
    until(lambda: leftovers(grid.space) == [])


def test_told_to_skip_it_goes_on_and_a_member_that_comes_too_late_is_reported(grid):
    grid.run({"handler": "obey"}, GATHER | {"gather": {"onDead": "skip"}})
    job = grid.submit([{"n": 1}, {"n": 2, "mend": True}])
    assert next(job.results(timeout=60)) == total_of([1])
    assert job.wait(60)
    grid.open_gate()
    grid.space.dead.retry()
    assert grid.space.job(job.id).wait(60)
    (letter,) = job.dead_letters()
    assert (letter.entry["n"], "after that had fired" in letter.error) == (2, True)
    with pytest.raises(Invalid, match="will not fire again"):
        grid.space.dead.retry()
    assert list(job.dead_letters()) == [letter]


def test_an_entry_that_reaches_it_in_no_job_is_reported(grid):
    grid.define(GATHER | {"take": {"kind": "Stray"}})
    grid.space.write({"n": 1}, kind="Stray")
    grid.space._run(Sweeper(store_of(grid.space)).sweep())
    assert [letter.entry for letter in grid.space.dead.list()] == [{"n": 1}]


def test_it_never_fires_on_a_job_whose_feeding_failed_unless_told_to(grid):
    grid.run({"handler": "same"}, GATHER)
    with pytest.raises(Invalid) as failure:
        grid.submit([*numbers(2500), "no entry"])
    job = grid.space.job(failure.value.__notes__[0].split()[-1].rstrip("."))
    accepted = int(failure.value.__notes__[0].split()[2].replace(",", ""))
    until(lambda: grid.stage(1).gathered == accepted)
    assert grid.results(numbers(2)) == [total_of([0, 1])]
    assert not job.done()
    job.seal()
    assert list(job.results(timeout=60)) == [total_of(range(accepted))]


def test_when_it_stops_being_a_gather_its_members_go_on(grid):
    grid.define({"handler": "same"}, GATHER)
    grid.start(0)
    job = grid.submit(numbers(10))
    until(lambda: grid.stage(1).gathered == 10)
    grid.define({"handler": "same"}, {"handler": "same"})
    grid.start(1)
    assert sorted_numbers(job.results(timeout=60)) == list(range(10))


def test_a_run_that_is_killed_and_resumed_gathers_once(shell):
    shell.pipeline({"handler": "obey"}, GATHER, watermarks={"high": 20})
    shell.input([{"n": n, "gated": n >= 30} for n in range(200)])
    run = shell.start(command := "run pipeline.yaml --input in.jsonl --output out.jsonl")
    until(shell.calls)
    run.kill()
    shell.open_gate()
    shell(command)
    assert shell.output() == [total_of(range(200))]


def test_the_mining_example_makes_one_report(shell):
    shell.input(TEXTS)
    shell(f"run {MINING}/pipeline.yaml --input in.jsonl --output out.jsonl")
    (report,) = shell.output()
    check_report(report)


def test_it_waits_for_a_queue_that_a_stage_upstream_shares_with_another(grid):
    rival = {"handler": "obey", "take": {"from": ["s0"]}}
    grid.define({"handler": "same"}, rival, rival, GATHER | {"take": {"from": ["s1"]}})
    for stage in (0, 1, 3):
        grid.start(stage)
    assert grid.results([{"n": 1, "sleep": 0.5}]) == [total_of([1])]


def test_a_key_is_found_however_a_table_spells_it_and_a_missing_one_is_named(shell):
    shell.pipeline({"handler": "total_async", "gather": {"by": "code"}})
    shell("run pipeline.yaml --input - --output out.jsonl", stdin="N;Code\n1;a\n2;b\n3;a\n")
    assert sorted(shell.output(), key=str) == [total_of([1, 3], "a"), total_of([2], "b")]
    assert "has no field 'code' to go by" in shell("run pipeline.yaml --input -", 1, stdin='{"n": 1}').stderr
