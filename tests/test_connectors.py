"""How entries get from stage to stage: connectors, chains, state and nested Pipelines."""

import random

import pytest
import yaml

from support import document, numbers, sorted_numbers, until
from tuplegrid import Invalid, LeaseExpired, Template
from tuplegrid.files.pipeline import load
from tuplegrid.testing import run_pipeline
from tuplegrid_worker.validation import to_pipeline


def reader(*writers, **where):
    return {"handler": "stamp", "take": {"from": list(writers), "where": where}}


def by_stage(results):
    return {
        by: sorted_numbers(r for r in results if r.get("by") == by) for by in {r.get("by") for r in results}
    }


def test_readers_of_one_stage_compete(grid):
    grid.run({"handler": "same"}, reader("s0"), reader("s0"))
    assert sorted_numbers(grid.results(numbers(3000))) == list(range(3000))


def test_a_broadcast_gives_each_reader_every_entry_that_it_wants(grid):
    writer = {"handler": "same", "write": {"broadcast": True}}
    grid.run(writer, {"handler": "stamp"}, reader("s0"), reader("s0", n={"lt": 7}))
    everything = list(range(1000))
    assert by_stage(grid.results(numbers(1000))) == {"s1": everything, "s2": everything, "s3": everything[:7]}


@pytest.mark.parametrize("broadcast", [False, True])
def test_outputs_are_routed_by_their_fields_and_the_rest_are_results(grid, broadcast):
    grid.run(
        {"handler": "same", "write": {"broadcast": broadcast}}, reader("s0", n=0), reader("s0", n={"gt": 2})
    )
    assert by_stage(grid.results(numbers(5))) == {"s1": [0], "s2": [3, 4], None: [1, 2]}


def test_several_stages_feed_one(grid):
    grid.run(
        {"handler": "same", "write": {"broadcast": True}}, reader("s0"), reader("s0"), reader("s1", "s2")
    )
    assert by_stage(grid.results(numbers(2))) == {"s3": [0, 0, 1, 1]}


def test_a_writer_can_wait_until_its_entry_is_taken(grid):
    space = grid.space
    lease = space.write({"n": 1}, kind="Parcel")
    assert not lease.wait_taken(0.05)
    with space.transaction() as transaction:
        transaction.take(Template.of("Parcel"))
        assert not lease.wait_taken(0.05)
    assert lease.wait_taken(0)
    with pytest.raises(LeaseExpired):
        space.write({}, kind="Parcel", lease=0.1).wait_taken()
    grid.run({"handler": "obey", "take": {"kind": "Parcel"}, "retry": {"backoff": "10ms"}})
    assert space.write({"fail": 1}, kind="Parcel").wait_taken(30)
    assert len(grid.calls()) == 2
    with pytest.raises(LeaseExpired, match="dead letter: rejected"):
        space.write({"do": "reject"}, kind="Parcel").wait_taken(30)


@pytest.mark.parametrize("middle", ["same", "same_async"])
def test_a_chain_streams_with_nothing_stored_between(grid, middle):
    grid.run({"chain": [f"handlers:{name}" for name in ("fan_out", middle, "odd_only", "typed", "pairs")]})
    with grid.space.notify(Template.of()) as written:
        assert sorted_numbers(grid.results([{"n": 8}])) == [2 + 4, 6 + 8]
        assert len(list(iter(lambda: written.get(0), None))) == 3


def test_a_stream_processor_is_given_a_batch(grid):
    grid.define({"handler": "pairs", "batch": 4})
    job = grid.submit(numbers(4))
    grid.start()
    assert sorted_numbers(job.results(timeout=30)) == [1, 5]


def test_an_entry_that_does_not_fit_a_later_link_is_a_dead_letter_at_once(grid):
    grid.run({"chain": ["handlers:same", "handlers:typed"]})
    (letter,) = grid.failures([{"n": "seven"}])
    assert (letter.attempts, "does not fit Item" in letter.error) == (1, True)


def test_a_running_count_stays_exact_through_failures_kills_and_rescaling(grid):
    chance, stage = random.Random(5), {"handler": "running_count", "stateBy": "key", "concurrency": 4}
    grid.define(stage | {"retry": {"backoff": "10ms"}})
    job = grid.submit([{"n": n, "key": n % 6, "fail": int(n % 50 == 0)} for n in range(600)])
    workers = [grid.start(), grid.start()]
    for moment in sorted(chance.sample(range(400), 3)):
        until(lambda moment=moment: grid.stage().done > moment)
        workers.pop(0).kill()
        workers.append(grid.start())
    assert {(r["n"], r["count"]) for r in job.results(timeout=60)} == {(n, n // 6 + 1) for n in range(600)}
    state = grid.space.dictionary("test/s0")
    assert dict(state) == {key: {"count": 100} for key in range(6)}
    grid.results([{"key": key, "forget": True} for key in range(6)])
    assert not state


def test_state_that_would_not_come_back_as_it_was_is_refused(grid):
    grid.run({"handler": "running_count", "stateBy": "key"})
    errors = sorted(letter.error for letter in grid.failures([{"key": 1, "numbered": True}, {"kye": 1}]))
    assert "no field 'key' to go by; it has: kye" in errors[0] and "use str(5)" in errors[1]


def test_state_in_a_stage_that_keeps_none_is_refused(grid):
    grid.run({"handler": "running_count"})
    assert "only kept in a stage with `stateBy`" in grid.failures([{}])[0].error


def save(folder, name, *stages, **spec):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(document(stages, name, **spec)))
    return folder / f"{name}.yaml"


def test_a_pipeline_is_a_stage_with_parameters_twice_in_one_parent(shell):
    save(shell.folder, "twice", {"handler": "add"}, {"handler": "add"}, params={"amount": 1})
    twice = {"pipeline": {"name": "twice"}}
    (shell.folder / "sub").mkdir()
    (shell.folder / "sub/own.py").write_text("def negate(entry): return {'n': -entry['n']}")
    save(
        shell.folder / "sub",
        "other",
        {"handler": "own:negate"},
        {"pipeline": {"name": "twice", "file": "../twice.yaml"}},
    )
    other = {"pipeline": {"name": "other", "file": "sub/other.yaml"}, "write": {"set": {"done": True}}}
    shell.pipeline(twice, twice | {"params": {"amount": 10}}, other)
    shell.input([{"n": 0}])
    shell("run pipeline.yaml --input in.jsonl --output out.jsonl")
    assert shell.output() == [{"n": -22 + 2, "done": True}]
    assert run_pipeline(shell.folder / "pipeline.yaml", [{"n": 0}]) == shell.output()


def test_a_nested_stages_own_parameter_wins(tmp_path):
    save(
        tmp_path,
        "inner",
        {"handler": "add"},
        {"handler": "add", "params": {"amount": 2}},
        params={"amount": 1},
    )
    outer = save(tmp_path, "outer", {"pipeline": {"name": "inner"}, "params": {"amount": 10}})
    assert run_pipeline(outer, [{"n": 0}]) == [{"n": 12}]


def test_a_nested_pipeline_can_be_in_the_same_file(tmp_path):
    documents = [
        document([{"handler": "same"}], "inner"),
        document([{"pipeline": {"name": "inner"}}], "outer"),
    ]
    (tmp_path / "both.yaml").write_text(yaml.safe_dump_all(documents))
    assert [stage.name for stage in load(tmp_path / "both.yaml").pipeline.spec.stages] == ["s0-s0"]


@pytest.mark.parametrize(
    ("inner", "outer", "message"),
    [
        ([{"pipeline": {"name": "outer"}}], {}, "cannot contain itself: outer > inner > outer"),
        ([{"handler": "same"}], {"params": {"amont": 1}}, "no parameter 'amont'"),
        (
            [{"handler": "same"}],
            {"concurrency": 2},
            "concurrency: a stage that is a Pipeline cannot set this",
        ),
        ([{"handler": "same"}], {"pipeline": {"name": "absent"}}, "cannot read .*absent.yaml"),
        ([{"handler": "same", "timeout": "x"}], {}, r"inner.yaml, line \d+: spec.stages\[0\].timeout"),
        ([{"handler": "same"}, {"handler": "same", "take": {"kind": "A"}}], {}, "passes entries by kind"),
        ([{"handler": "same", "take": {"where": {"n": 1}}}], {}, "its first stage has a `where`"),
        ([{"handler": "same", "name": "x" * 62}], {}, "as the stage 's0-xx"),
    ],
)
def test_bad_nesting_is_refused_with_its_cause(tmp_path, inner, outer, message):
    save(tmp_path, "inner", *inner)
    with pytest.raises(Invalid, match=f"outer.yaml, line .*{message}"):
        load(save(tmp_path, "outer", {"pipeline": {"name": "inner"}} | outer))


def test_nesting_that_multiplies_is_refused_at_the_limit(tmp_path):
    save(tmp_path, "p0", *[{"handler": "same"}] * 60)
    for level in range(1, 8):
        file = save(tmp_path, f"p{level}", *[{"pipeline": {"name": f"p{level - 1}"}}] * 60)
    with pytest.raises(Invalid, match="the limit is 64"):
        load(file)


GATHER = {"handler": "total", "gather": {}}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"handler": "same"}, reader("s9")], "no stage is named 's9'; the stages are s0, s1"),
        ([reader("s2"), GATHER, {"handler": "same"}], "a cycle through the barrier of 's1'"),
        (
            [{"handler": "same", "take": {"kind": "A"}}, GATHER | {"write": {"kind": "A"}}],
            "a cycle through the barrier",
        ),
        ([{"handler": "same"}, GATHER | reader("s2"), GATHER | reader("s0")], "list it after that one"),
        ([{"handler": "same", "write": {"broadcast": True}}], "no stage takes from 's0'"),
        ([{"handler": "same", "write": {"kind": "A"}}, reader("s0")], "its outputs have no kind"),
        ([{"handler": "same"}, GATHER, reader("s0", n=1)], "leave none for its other readers"),
        ([{"handler": "same", "take": {"kind": "A", "from": ["s0"]}}], "either a kind or from"),
        ([{"handler": "same", "params": {"p": "x" * 10**5}}], "the limit is 60,000 bytes"),
        ([GATHER | {"gather": None}], "write gather: {}"),
        ([GATHER | {"gather": {"by": None}}], "gather.by: with no value"),
        ([{"handler": "same", "orderBy": None}], "orderBy: with no value"),
        ([{"handler": "same", "broadcast": True}], "did you mean 'write.broadcast'"),
        ([GATHER | {"batch": 2}], "both gather and batch"),
        ([{"handler": "same", "chain": ["a:b"]}], "either a handler"),
    ],
)
def test_a_flow_that_cannot_work_is_refused_with_its_cause(stages, message):
    with pytest.raises(Invalid, match=message):
        to_pipeline(document(stages))


def test_a_sync_link_of_an_async_chain_cannot_lose_its_writes_in_silence(grid):
    grid.run({"chain": ["handlers:same_async", "handlers:with_params", "handlers:note_aside"]})
    (letter,) = grid.failures(numbers(1))
    assert "must be async too" in letter.error
