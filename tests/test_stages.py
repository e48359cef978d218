"""Every form of handler, and every field of a stage."""

import re
import signal
from itertools import islice, pairwise
from pathlib import Path

import pytest

from handlers import Doc, Item, Pdf
from support import leftovers, numbers, sorted_numbers, store_of, until
from tuplegrid import AsyncSpace, Full, Invalid, JobFailed, Template
from tuplegrid_space import filing, upkeep
from tuplegrid_space.keys import Key, Phase
from tuplegrid_space.sweeper import Sweeper


def test_sync_async_filtering_and_generator_handlers_chain(grid):
    grid.run(
        {"handler": "fan_out"},
        {"handler": "same_async"},
        {"handler": "odd_only"},
        {"handler": "fan_out_async"},
    )
    assert sorted_numbers(grid.results({"n": 4})) == [0, 0, 1, 2]
    until(lambda: leftovers(grid.space) == [])


def test_a_handler_gets_the_class_it_is_annotated_with(grid):
    grid.run({"handler": "typed"}, {"handler": "typed"})
    assert grid.results([{"n": 1}]) == grid.results(Item(n=1)) == [Item(n=3)]


def test_stages_take_by_template_with_subtypes_and_predicates(grid):
    grid.run(
        {
            "handler": "obey",
            "take": {"kind": "Doc", "where": {"status": "new"}},
            "write": {"set": {"status": "seen"}},
        },
        {
            "handler": "describe",
            "take": {"kind": "Doc", "where": {"status": "read", "n": {"gt": 1}}},
            "write": {"kind": "Report"},
        },
    )
    grid.space.write_many([Doc(n=0), Doc(n=1, status="read"), Pdf(n=2, status="read")])
    assert grid.space.take(Template.of("Report"), timeout=30) == {"n": 2, "class": "Pdf"}
    assert grid.space.take(Doc.where(status="seen"), timeout=30) == Doc(n=0, status="seen")
    assert list(grid.space.contents(Doc)) == [Doc(n=1, status="read")]
    with pytest.raises(Invalid, match="would not take this entry"):
        grid.submit({"n": 5, "status": "typo"})


def test_entries_written_before_their_stage_existed_are_processed(grid):
    grid.space.write_many(Doc(n=n) for n in range(10))
    grid.run({"handler": "describe", "take": {"kind": "Doc"}, "write": {"kind": "Report"}})
    until(lambda: grid.space.count(Template.of("Report")) == 10)


def test_stages_whose_templates_overlap_compete_and_run_each_entry_once(grid):
    stage = {"handler": "obey", "params": {"sleep": 0.01}, "write": {"kind": "Out"}}
    grid.run(stage | {"take": {"kind": "In"}}, stage | {"take": {"kind": "In", "where": {"n": {"lt": 300}}}})
    assert sorted_numbers(grid.results(numbers(320))) == sorted_numbers(grid.calls()) == list(range(320))
    assert grid.calls(stage="s0")
    assert max(call["n"] for call in grid.calls(stage="s1")) < 300


def test_a_batch_is_of_one_job_and_its_bad_entry_fails_alone(grid):
    grid.run({"handler": "batched", "batch": 8, "retry": {"attempts": 1}})
    assert max(result["batch"] for result in grid.results(numbers(50))) == 8
    assert [letter.entry["n"] for letter in grid.failures([*numbers(7), {"n": 7, "fail": 1}])] == [7]
    jobs = [grid.submit({"n": n}) for n in range(10)]
    assert [sorted_numbers(job.results()) for job in jobs] == [[n] for n in range(10)]


def test_a_retry_has_the_same_id_and_the_next_attempt_number(grid):
    grid.run({"handler": "obey", "retry": {"backoff": "10ms"}})
    assert len(grid.results([{"n": 0, "fail": 2}, {"n": 1}])) == 2
    assert [call["attempt"] for call in grid.calls(n=0)] == [1, 2, 3]
    assert len({call["id"] for call in grid.calls(n=0)}) == 1 != len({call["id"] for call in grid.calls()})


def test_retry_uses_up_no_attempt(grid):
    grid.run({"handler": "obey", "retry": {"attempts": 1}})
    job = grid.submit({"n": 0, "do": "defer"})
    until(lambda: len(grid.calls(attempt=1)) >= 3)
    grid.open_gate()
    assert len(list(job.results())) == 1


def test_a_retry_waits_in_the_store_and_status_says_why_and_until_when(grid):
    grid.run({"handler": "obey", "retry": {"backoff": "1h"}})
    grid.submit({"n": 0, "fail": 1})
    retry = until(lambda: grid.stage().next_retry)
    assert (retry.error, retry.attempt) == ("ValueError: told to fail", 2)
    assert retry.at - grid.status().at > 3500
    assert len(grid.results({"n": 1})) == 1


@pytest.mark.parametrize(
    ("entry", "attempts", "reason"),
    [
        ({"fail": 9}, 2, "ValueError: told to fail"),
        ({"do": "exit"}, 2, "SystemExit"),
        ({"do": "reject"}, 1, "rejected: told to"),
        ({"do": "unserialisable"}, 1, "cannot be serialised"),
        ({"do": "number"}, 1, "a dict or an Entry, not int"),
        ({"do": "huge"}, 1, "the limit is 256 MiB"),
    ],
)
def test_a_failure_ends_as_a_dead_letter_with_its_reason(grid, entry, attempts, reason):
    grid.run({"handler": "obey", "retry": {"attempts": 2, "backoff": "10ms"}})
    (letter,) = grid.failures([{"n": 0}, {"n": 1, **entry}])
    assert reason in letter.error
    assert letter.attempts == len(grid.calls(n=1)) == attempts


def test_an_entry_that_does_not_fit_the_class_fails_its_job_after_the_other_results(grid):
    grid.run({"handler": "typed"})
    results = grid.submit([{"n": "1"}, {"n": 1}]).results()
    assert next(results) == Item(n=2)
    with pytest.raises(JobFailed, match=r"does not fit Item: Expected `int`, got `str`"):
        next(results)


def test_large_entries_pass_through_stages_and_leave_nothing_behind(grid):
    grid.run({"handler": "obey", "retry": {"backoff": "10ms"}}, {"handler": "same_async"})
    entries = [
        {"n": n, "fail": 1, "text": "é" * size} for n, size in enumerate([10_000, 400_000, 10_000_000])
    ]
    assert sorted(grid.results(entries), key=lambda entry: entry["n"]) == entries
    until(lambda: leftovers(grid.space) == [])


def test_a_quick_stage_does_not_load_a_backlog_of_large_entries_at_once(grid):
    (worker,) = grid.run({"handler": "odd_only"})
    grid.results(numbers(1000))
    with grid.space.transaction() as tx:
        job = tx.submit("test", [{"n": 0, "text": "x" * 10_000_000}] * 40)
    assert job.wait(90)
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{worker.process.pid}/status").read_text())
    assert int(peak[1]) < 250_000  # kB; the backlog is 400 MB


def test_a_large_dead_letter_can_be_retried(grid):
    grid.run({"handler": "obey"})
    job = grid.submit(entry := {"n": 0, "mend": True, "text": "x" * 600_000})
    assert job.wait(30)
    grid.open_gate()
    assert grid.space.dead.retry() == 1
    assert list(job.results()) == [entry]


def test_the_rate_limit_holds_over_all_replicas(grid):
    grid.run({"handler": "obey", "rateLimit": "40/s", "concurrency": 4})
    grid.start()
    assert len(grid.results(numbers(100))) == 100
    starts = sorted(call["at"] for call in grid.calls())
    assert starts[-1] - starts[0] >= (100 - 10) / 40


def test_a_paused_pipeline_keeps_its_entries_until_it_is_resumed(grid):
    grid.run({"handler": "obey"}, paused=True)
    job = grid.submit(numbers(3))
    assert not job.wait(0.5)
    assert not grid.calls()
    grid.define({"handler": "obey"})
    assert len(list(job.results())) == 3


def test_writers_pause_at_the_high_watermark_and_resume_at_the_low_one(grid):
    grid.define({"handler": "obey"}, watermarks={"high": 5, "low": 2})
    with pytest.raises(Full) as full:
        grid.submit(numbers(20), timeout=0.1)
    assert full.value.accepted == grid.stage().depth == 5
    for depth in (4, 3):
        grid.space.take(Template.of())
        with pytest.raises(Full, match=f"with {depth} entries"):
            grid.submit({"n": 0}, timeout=0)
    grid.space.take(Template.of())
    grid.submit(numbers(3), timeout=0)
    assert grid.stage().depth == 5


def test_a_stage_is_held_back_by_the_next_and_goes_on_when_that_drains(grid):
    grid.run(
        {"handler": "same"},
        {"handler": "obey", "params": {"gated": True}, "watermarks": {"high": 5, "low": 2}},
    )
    job = grid.submit(numbers(300))
    until(lambda: grid.stage(0).held_back)
    grid.open_gate()
    depths = []
    until(lambda: depths.append(grid.stage(1).depth) or job.done(), every=0)
    assert max(depths) <= 5 + 1  # what a slot had claimed still commits
    assert sorted_numbers(job.results()) == list(range(300))


def test_a_fan_out_of_100_000_passes_a_high_watermark_of_5(grid):
    grid.run({"handler": "fan_out"}, {"handler": "same"}, watermarks={"high": 5, "low": 2})
    assert sorted_numbers(grid.results([{"n": 100_000}, {"n": 3}])) == sorted([*range(100_000), 0, 1, 2])


def test_a_cycle_never_waits_on_itself(grid):
    grid.run(
        {
            "handler": "same",
            "take": {"kind": "Piece", "where": {"step": "split"}},
            "write": {"set": {"step": "checked"}},
        },
        {"handler": "halve", "take": {"kind": "Piece", "where": {"step": "checked"}}},
        watermarks={"high": 5, "low": 2},
    )
    assert grid.results({"size": 512}) == [{"size": 1, "step": "done"}] * 512


def test_a_handler_that_returns_what_it_takes_does_not_go_round_for_ever(grid):
    grid.run({"handler": "unchanged", "take": {"kind": "Doc", "where": {"status": "new"}}})
    (letter,) = grid.failures([Doc(n=1)])
    assert "takes exactly what it writes" in letter.error


def test_a_job_can_be_found_by_id_read_in_parts_and_cancelled(grid):
    grid.run({"handler": "obey"})
    job = grid.submit(numbers(10))
    assert job.wait(30)
    first = next(job.results())
    assert sorted_numbers([first, *job.results()]) == list(range(10))
    doomed = grid.submit([{"n": n, "gated": True} for n in range(100, 110)])
    until(lambda: grid.calls(n=100))
    grid.space.job(doomed.id).cancel()
    grid.open_gate()
    assert list(doomed.results()) == []
    assert sorted_numbers(grid.results(numbers(2))) == [0, 1]
    until(lambda: leftovers(grid.space) == [])


async def test_a_job_that_is_looked_up_anew_for_each_page_gives_each_result_once(grid):
    grid.run({"handler": "same"})
    id, pages = grid.submit(numbers(40)).id, []
    for _ in range(10):
        pages += islice(grid.space.job(id).results(timeout=60), 2)
    until(lambda: len(grid.space.job(id).peek()) == 20)
    async with AsyncSpace.connect(grid.space.name, grid.url) as space:
        for _ in range(20):
            async for result in space.job(id).results(timeout=60):
                pages.append(result)
                break
    assert sorted_numbers(pages) == list(range(40))


async def test_many_async_jobs_each_get_only_their_own_results(grid):
    grid.run({"handler": "same"}, {"handler": "same_async"})

    async def entries(job):
        for n in range(3):
            yield {"job": job, "n": n}

    async with AsyncSpace.connect(grid.space.name, grid.url) as space:
        jobs = [await space.submit("test", entries(job)) for job in range(30)]
        for number, job in enumerate(jobs):
            assert [result["job"] async for result in job.results(timeout=30)] == [number] * 3


def test_entries_for_a_stage_that_was_removed_are_reported_and_kept(grid):
    grid.define({"handler": "same"}, {"handler": "same"})
    grid.start(0)
    job = grid.submit(numbers(5))
    until(lambda: grid.stage(1).depth == 5)
    grid.define({"name": "renamed", "handler": "same"}, {"handler": "same"})
    until(lambda: grid.space.count(Template.of()) and grid.status().stranded == {"test/s0": 5})
    assert not job.done()
    grid.run({"handler": "same", "name": "rescue", "take": {"kind": "test/s0"}})
    assert sorted_numbers(job.results(timeout=30)) == list(range(5))


def test_an_ordered_group_runs_one_at_a_time_in_order_through_retries_and_crashes(grid):
    (doomed,) = grid.run(
        {"handler": "obey", "orderBy": "group", "concurrency": 4, "retry": {"backoff": "10ms"}}
    )
    grid.start()
    job = grid.submit([{"n": n, "group": n % 5, "fail": n % 7 == 0} for n in range(200)])
    until(lambda: len(grid.calls()) > 50)
    doomed.kill()
    assert sorted_numbers(job.results(timeout=60)) == list(range(200))
    for group in range(5):
        assert all(a <= b for a, b in pairwise(call["n"] for call in grid.calls() if call["n"] % 5 == group))
    sweeper = Sweeper(store_of(grid.space))  # the kill may have come between a commit and its purge
    until(lambda: grid.space._run(sweeper.sweep()) or leftovers(grid.space) == [])


def test_ordered_groups_run_in_parallel(grid):
    grid.run({"handler": "obey", "orderBy": "group", "concurrency": 8})
    grid.submit([{"n": n, "group": n % 3, "gated": True} for n in range(9)])
    until(lambda: grid.stage().running == 3 == len(grid.calls()))
    assert sorted_numbers(grid.calls()) == [0, 1, 2]


PERL = r"""$| = 1;
while (<STDIN>) {
    my ($n) = /"n":(\d+)/;
    exit 9 if $n == 4;
    my ($id) = /("id":"[^"]+")/;
    my $line = "{$id, " . ($n == 3 ? '"reject": "three"' : '"outputs": [{"n": ' . $n * 10 . '}]') . "}\n";
    print $n == 5 ? $line x 2 : $n == 6 ? $line =~ s/"id":"/"id":"other/r : $line;
}"""


def test_a_stage_can_be_a_program_in_another_language(grid):
    grid.run({"command": ["perl", "-e", PERL], "concurrency": 2, "retry": {"attempts": 1}})
    assert sorted_numbers(grid.results(numbers(3))) == [0, 10, 20]
    errors = sorted(letter.error for letter in grid.failures([{"n": 3}, {"n": 4}]))
    assert errors == ["CommandFailed: the command ended without an answer, with status 9", "rejected: three"]
    assert ["exactly one line" in letter.error for letter in grid.failures([{"n": 5}, {"n": 6}])] == [
        True
    ] * 2
    assert sorted_numbers(grid.results(numbers(3))) == [0, 10, 20]


def test_a_dead_letter_that_has_outlived_its_lease_runs_when_it_is_retried(grid):
    grid.run({"handler": "obey", "take": {"kind": "Task"}, "write": {"kind": "Done"}})
    grid.space.write({"n": 1, "mend": True}, kind="Task")
    until(grid.space.dead.count)

    async def outlived(_, stored):
        return None if stored.pack.expires else [filing.whole(stored, expires=1)]

    grid.space._run(upkeep.rewrite(store_of(grid.space), Key(Phase.DEAD), outlived))
    grid.open_gate()
    assert grid.space.dead.retry() == 1
    assert grid.space.take(Template.of("Done"), timeout=60)["n"] == 1


def test_results_can_be_read_a_page_at_a_time(grid):
    grid.run({"handler": "same"})
    job, read = grid.submit(numbers(100)), []
    while page := list(islice(job.results(timeout=60), 10)):
        read += page
    assert sorted_numbers(read) == list(range(100))


def test_a_handler_can_terminate_the_processes_that_it_forks(grid):
    grid.run({"handler": "end_a_child"})
    assert grid.results([{}]) == [{"status": -signal.SIGTERM}]


def test_an_empty_selection_of_dead_letters_selects_none(grid):
    grid.run({"handler": "obey"})
    (letter,) = grid.failures([{"do": "reject"}])
    assert grid.space.dead.drop(ids=[]) == 0
    for selection in ({"job": ""}, {"job": "*"}, {"ids": letter.id}):
        with pytest.raises(Invalid):
            grid.space.dead.drop(**selection)
    assert list(grid.space.dead.list(ids=[letter.id])) == [letter]


def test_a_transaction_that_is_kept_past_its_call_refuses_writes(grid):
    grid.run({"handler": "keep_the_transaction", "retry": {"attempts": 1}})
    (letter,) = grid.failures(numbers(2))
    assert "already ended" in letter.error
    assert grid.space.count(Template.of("Aside")) == 1


@pytest.mark.parametrize(
    ("stage", "results"),
    [
        ({"handler": "use_up_params", "params": {"numbers": [1, 2]}}, [{"n": 2}] * 3),
        ({"handler": "yield_or_return"}, numbers(3)),
        ({"handler": "read_twice", "gather": {}}, [{"n": 3, "count": 3}]),
    ],
    ids=lambda each: each["handler"] if isinstance(each, dict) else "",
)
def test_ordinary_python_in_a_handler_means_what_it_says(grid, stage, results):
    grid.run(stage)
    assert sorted(grid.results(numbers(3)), key=str) == results


def test_an_ill_typed_output_is_a_dead_letter_and_blocks_no_reader(grid):
    grid.run({"handler": "to_doc"})
    (letter,) = grid.failures([{"n": "x"}, {"n": 1}])
    assert "does not fit Doc" in letter.error
    assert grid.space.take(Template.of("Doc"))["n"] == 1


def test_a_transactions_job_is_whole_and_begins_with_the_commit(grid):
    grid.define({"handler": "same"})
    with grid.space.transaction() as transaction:
        with pytest.raises(Invalid):
            transaction.submit("test", [{"text": "x" * 5_000_000}, {"n": object()}])
        job = transaction.submit("test", numbers(2))
        with pytest.raises(Invalid, match="when its transaction commits"):
            job.wait()
    assert not job.done()
    assert grid.stage().depth == 2
