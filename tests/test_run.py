"""The commands, as a user gives them."""

import gc
import json
import re
import resource
import signal
import subprocess
import urllib.request
from contextlib import suppress

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import ROOT, TESTS, document, is_gone, numbers, sorted_numbers, until
from tuplegrid import Invalid, JobFailed, Space
from tuplegrid.testing import run_pipeline

RUN = "run pipeline.yaml --input in.jsonl --output out.jsonl"


def test_a_finished_run_starts_afresh(shell):
    shell.pipeline({"handler": "obey"}, {"handler": "same_async"})
    for count in (30, 10):
        shell.input(numbers(count))
        assert shell(RUN).stdout == ""
        assert sorted_numbers(shell.output()) == list(range(count))


def test_data_goes_from_stdin_to_stdout_and_all_else_to_stderr(shell):
    shell.pipeline(
        {"handler": "obey"},
        {"handler": "with_params", "params": {"p": 1}, "env": [{"name": "GREETING", "value": "hi"}]},
    )
    done = shell("run pipeline.yaml --input - --output -", stdin='{"do": "print"}\n')
    assert json.loads(done.stdout) == {"do": "print", "p": 1, "env": "hi"}
    assert r"s0: \u001b[2Jchatter" in done.stderr


def test_a_line_on_stdin_is_processed_before_the_next_comes(shell):
    shell.pipeline({"handler": "same"})
    run = shell.start("run pipeline.yaml --input -", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    for n in range(2):
        print(json.dumps({"n": n}), file=run.stdin, flush=True)
        assert json.loads(run.stdout.readline()) == {"n": n}
    run.stdin.close()
    assert run.wait() == 0


def test_a_key_is_the_value_that_the_handler_sees_however_a_cell_spells_it(shell):
    (shell.folder / "in.csv").write_text("Customer,Region,Member\n7,north,0\n7 ,,FALSE\n007,north,\n")
    shell.input([{"customer": 7}])
    shell.pipeline({"handler": "count_sales", "stateBy": "customer", "take": {"kind": "Sale"}})
    shell("run pipeline.yaml --input in.csv --output out.jsonl")
    assert shell.output() == [{"key": 7, "count": count, "region": "north"} for count in (1, 2, 3)]
    shell("run pipeline.yaml --input in.jsonl --output out.jsonl")
    assert shell.output() == [{"key": 7, "count": 4, "region": "north"}]
    shell.pipeline({"handler": "sales_total", "gather": {"by": "region"}})
    shell("run pipeline.yaml --input in.csv --output out.jsonl")
    assert shell.output() == [{"key": "north", "count": 3}]
    shell.pipeline({"handler": "sales_total", "gather": {"by": "member"}})
    shell("run pipeline.yaml --input in.csv --output out.jsonl")
    assert shell.output() == [{"key": False, "count": 3}]
    shell.pipeline({"handler": "count_sales", "stateBy": "region"})
    shell("run pipeline.yaml --input in.csv --output out.jsonl", status=1)
    assert "cannot go by a default" in shell("dead list").stdout
    assert "tested with != twice" in shell("take Sale n!=1 n!=2", status=2).stderr
    assert "given 2 times" in shell("run pipeline.yaml --input in.csv --input=in.jsonl", status=2).stderr


def test_csv_cells_are_text_unless_the_class_says_otherwise(shell):
    (shell.folder / "in.csv").write_bytes("\ufeffN;Code;Price\r\n1;007;2.5\r\n\r\n2;é;\r\n".encode())
    shell.pipeline({"handler": "same"})
    shell("run pipeline.yaml --input in.csv --output out.jsonl")
    assert {"N": "1", "Code": "007", "Price": "2.5"} in shell.output()
    shell.pipeline({"handler": "typed"})
    shell("run pipeline.yaml --input in.csv --output out.jsonl")
    assert sorted(shell.output(), key=str) == [
        {"n": 2, "code": "007", "price": 2.5},
        {"n": 3, "code": "é", "price": None},
    ]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_and_leaves_no_process(shell, stop):
    shell.pipeline(
        {"handler": "obey", "params": {"sleep": 0.001}}, {"handler": "same"}, watermarks={"high": 500}
    )
    shell.input(numbers(8000))
    for progress in (1, 1500, 3000):
        run = shell.start(RUN)
        until(
            lambda progress=progress: (
                len(shell.output()) >= progress and shell.log().count("/metrics") == len(shell.started)
            )
        )
        family = run.children(recursive=True)
        run.send_signal(stop)
        assert run.wait() == (130 if stop == signal.SIGINT else -stop)
        until(lambda family=family: all(map(is_gone, family)), timeout=5)
        with (shell.folder / "out.jsonl").open("a") as output:
            output.write('{"n": 0}\n{"half a li')  # written, and not yet committed
    assert "resuming" in shell(RUN).stderr
    assert sorted_numbers(shell.output()) == list(range(8000))
    assert "Traceback" not in shell.log()


def test_unfinished_state_with_other_files_gets_a_message_that_says_what_to_do(shell):
    shell.pipeline({"handler": "obey", "concurrency": 2})
    shell.input([{"n": 0}, {"n": 1, "gated": True}])
    run = shell.start(RUN)
    until(lambda: shell.output() and shell.calls(n=1))
    assert "another tuplegrid is using" in shell(RUN, 2).stderr
    run.send_signal(signal.SIGINT)
    until(lambda: "Ctrl-C stops them now" in shell.log())
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert "give that --output" in shell(RUN.replace("out.jsonl", "other"), 2).stderr
    shell.pipeline({"handler": "obey"}, {"handler": "same"})
    assert "has been through other stages (s0)" in shell(RUN, 2).stderr
    shell.pipeline({"handler": "obey"})
    shell.input([{"n": 5}])
    assert re.search("input .in.jsonl. was not this one.*--fresh", shell(RUN, 2).stderr)
    assert shell.output() == [{"n": 0}]
    shell(f"{RUN} --fresh")
    assert shell.output() == [{"n": 5}]


def test_an_unfinished_run_resumes_in_the_folder_that_its_backup_is_restored_to(shell):
    shell.pipeline({"handler": "obey", "concurrency": 2})
    shell.input([{"n": 0}, {"n": 1, "gated": True}])
    run = shell.start(RUN)
    until(lambda: shell.output() and shell.calls(n=1))
    run.kill()
    shell("backup test file")
    shell("restore file --state moved")
    shell.open_gate()
    assert "resuming" in shell(f"{RUN} --state moved").stderr
    assert sorted_numbers(shell.output()) == [0, 1] and len(shell.calls(n=0)) == 1


def test_fresh_clears_the_state_of_a_pipeline_that_serves(shell):
    shell.pipeline({"handler": "running_count", "stateBy": "key"})
    shell.input([{"key": 1, "n": 0}])
    shell(RUN)
    first = shell.output()
    serving = shell.start("run pipeline.yaml --fresh")
    until(lambda: "serving" in shell.log())
    serving.terminate()
    assert serving.wait() == 0
    shell(RUN)
    assert shell.output() == first


def test_a_run_outlasts_its_server_and_its_workers(shell):
    shell.pipeline({"handler": "obey", "params": {"sleep": 0.001}}, {"handler": "same"})
    shell.input(numbers(6000))
    run = shell.start(RUN)
    for progress, victim in [(200, "nats-server"), (1500, "tuplegrid_worker s0"), (2500, "nats-server")]:
        until(lambda progress=progress: len(shell.calls()) >= progress)
        until(
            lambda victim=victim: [
                p for p in run.children() if not is_gone(p) and victim in " ".join(p.cmdline())
            ]
        )[0].kill()
    assert run.wait() == 0
    assert sorted_numbers(shell.output()) == list(range(6000))


def test_dead_letters_are_listed_retried_and_dropped(shell):
    shell.pipeline({"handler": "obey", "retry": {"attempts": 1}})
    shell.input([{"n": 0}, {"n": 1, "mend": True}, {"n": 2, "fail": 9, "message": "\x1b[31m[bold]"}])
    assert "2 dead letter(s)" in shell(RUN, 1).stderr
    listing = shell("dead list").stdout
    assert r"ValueError: \u001b[31m[bold]" in listing
    assert "handlers.py" in listing
    ids = {
        letter["entry"]["n"]: letter["id"]
        for letter in map(json.loads, shell("dead list --json").stdout.splitlines())
    }
    shell.open_gate()
    assert "has the id 'nope'; nothing was changed" in shell(f"dead drop {ids[2]} nope", 2).stderr
    assert "'*' is not a job's id" in shell("dead drop --job *", 2).stderr
    shell(f"dead drop {ids[2]}")
    assert "no stage named 's9' (stages here: test/s0)" in shell("dead retry --stage s9", 2).stderr
    shell("dead retry --stage s0")
    assert "0 dead letter(s)" in shell("dead list --stage test/s0").stderr
    shell(RUN)
    assert sorted_numbers(shell.output()) == [0, 1]


def test_a_pipeline_that_serves_scales_and_takes_submissions(shell):
    shell.pipeline({"handler": "obey", "scale": {"max": 2, "idle": "1s"}})
    run, url = shell.serve()
    with Space.connect("test", url) as space:

        def stage():
            return space.status().pipelines[0].stages[0]

        until(
            lambda: (
                stage().wanted == 0
                and not any(
                    "tuplegrid_worker" in child.cmdline() for child in run.children() if not is_gone(child)
                )
            )
        )
        job = space.submit("test", [{"n": n, "gated": True} for n in range(5)])
        until(lambda: stage().running == 2)
        (status,) = json.loads(shell("status --json").stdout)["spaces"][0]["pipelines"][0]["stages"]
        assert (status["depth"], status["replicas"]) == (5, 2)
        shell.open_gate()
        shell.input([{"n": 99}])
        assert shell(f"submit test --input in.jsonl --server {url}").stdout == '{"n":99}\n'
        detached = shell("submit pipeline.yaml --input in.jsonl --detach", TUPLEGRID_URL=url).stdout.strip()
        assert shell(f"submit test --job {detached}").stdout == '{"n":99}\n'
        assert sorted_numbers(job.results()) == list(range(5))
        until(lambda: stage().replicas == 0)
    assert re.search(r"s0 +0 .* 7 ", shell("status").stdout)
    shell.start("top")
    until(lambda: "s0: queue 0" in shell.log())

    with urllib.request.urlopen(re.search(r"http://\S+/metrics", shell.log())[0]) as response:
        samples = [
            s for family in text_string_to_metric_families(response.read().decode()) for s in family.samples
        ]
    values = {(sample.name, sample.labels.get("outcome")): sample.value for sample in samples}
    assert values["tuplegrid_entries_total", "done"] == values["tuplegrid_handler_seconds_count", None] == 7
    assert values["tuplegrid_queue_wait_seconds_count", None] == 7
    assert values["tuplegrid_queue_depth", None] == values["tuplegrid_replicas", None] == 0
    assert {label for sample in samples for label in sample.labels} == {
        "space",
        "pipeline",
        "stage",
        "outcome",
        "le",
    }

    password = url.split(":")[2].split("@")[0]
    assert password not in shell.log() + str([child.cmdline() for child in run.children(recursive=True)])
    run.terminate()
    assert run.wait() == 0


def test_run_uses_a_server_that_is_named(shell):
    server = shell.start("server --state kept", stdout=subprocess.PIPE)
    url = server.stdout.readline().strip()
    shell.pipeline({"handler": "same"})
    shell.input(numbers(3))
    shell(f"{RUN} --server {url}")
    assert sorted_numbers(shell.output()) == [0, 1, 2]
    (nats,) = [child for child in server.children() if "nats-server" in child.name()]
    assert {c.laddr.ip for c in psutil.Process(nats.pid).net_connections()} == {"127.0.0.1"}
    server.terminate()
    assert server.wait() == 0
    assert "cannot connect to nats://127.0.0.1" in shell(f"status --server {url}", 3).stderr


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (
            {"handler": "absent:f"},
            r"pipeline.yaml, line \d+: spec.stages\[1\].handler: .*no module 'absent'; put absent.py in",
        ),
        ({"handler": "sam"}, "has no 'sam'; did you mean 'same'"),
        ({"handler": "broken:f"}, r"ZeroDivisionError: .*broken.py, line 2"),
        ({"handler": "crashing:f"}, "killed by SIGSEGV"),
        ({"handler": "needs_two"}, "annotated tuplegrid.Context"),
        ({"handler": "batched"}, "needs `batch`"),
        ({"handler": "describe", "take": {"kind": "Doc", "where": {"stat": 1}}}, "Doc has no field 'stat'"),
        ({"handler": "typed", "take": {"kind": "Item"}}, "always returns Item, so the stage takes exactly"),
        ({"handler": "typed", "write": {"set": {"cod": "a"}}}, "Item has no field 'cod'"),
        ({"handler": "same", "concurency": 2}, "did you mean 'concurrency'"),
    ],
)
def test_a_bad_pipeline_gets_one_message_and_nothing_runs(shell, stage, message):
    (shell.folder / "broken.py").write_text("print('loading')\n1 / 0")
    (shell.folder / "crashing.py").write_text("import ctypes; ctypes.string_at(0)")
    shell.pipeline({"handler": "obey"}, stage)
    shell.input(numbers(1))
    for command in (RUN, "validate pipeline.yaml"):
        (line,) = shell(command, 2).stderr.splitlines()
        assert re.search(message, line)
    assert not shell.calls()


def test_a_broken_line_is_found_before_anything_runs_or_is_overwritten(shell):
    shell.pipeline({"handler": "obey"})
    (shell.folder / "in.jsonl").write_text('{"n": 1}\n\n{"n": \n')
    (shell.folder / "out.jsonl").write_text('{"kept": true}\n')
    assert "in.jsonl, line 3" in shell(RUN, 2).stderr
    assert (shell.calls(), shell.output()) == ([], [{"kept": True}])
    assert "is the input too" in shell("run pipeline.yaml --input out.jsonl --output out.jsonl", 2).stderr


def test_a_users_test_gets_the_results_or_the_handlers_own_exception(shell, monkeypatch):
    monkeypatch.setattr("handlers.SCRATCH", shell.folder)
    shell.pipeline({"handler": "same_async"}, {"handler": "obey"})
    assert sorted_numbers(run_pipeline(shell.folder / "pipeline.yaml", numbers(3))) == [0, 1, 2]
    with pytest.raises(ValueError, match="told to fail") as failure:
        run_pipeline(shell.folder / "pipeline.yaml", [{"n": 0, "fail": 1}])
    assert failure.traceback[-1].path == TESTS / "handlers.py"


def test_a_users_tests_can_run_pipelines_whose_modules_share_a_name(tmp_path):
    for name in ("x/below", "x", "y"):
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        (folder / "namesake.py").write_text(
            f"import time\ndef f(e): time.sleep(e['s']); return dict(by={name!r})"
        )
        (folder / "p.yaml").write_text(json.dumps(document([{"handler": "namesake:f", "timeout": "2s"}])))
        assert run_pipeline(folder / "p.yaml", [{"s": 0}]) == [{"by": name}]
    with pytest.raises(JobFailed, match="timeout of 2 s"):
        run_pipeline(folder / "p.yaml", [{"s": 60}])


def test_a_users_tests_leak_no_descriptors_and_mix_no_environments(shell):
    def descriptors():
        gc.collect()
        return psutil.Process().num_fds()

    shell.pipeline({"handler": "same"}, {"handler": "same_async"})
    run_pipeline(shell.folder / "pipeline.yaml", numbers(1))
    before = descriptors()
    for _ in range(3):
        run_pipeline(shell.folder / "pipeline.yaml", numbers(1))
    until(lambda: descriptors() <= before, every=0.2)
    shell.pipeline(*({"handler": "same", "env": [{"name": "MODE", "value": mode}]} for mode in "ab"))
    with pytest.raises(Invalid, match="two stages give MODE different values"):
        run_pipeline(shell.folder / "pipeline.yaml", [])


def test_an_interrupted_submit_and_its_sequel_write_each_result_once(shell):
    shell.pipeline({"handler": "obey", "params": {"sleep": 0.002}})
    shell.input(numbers(1000))
    shell.serve()
    job = shell("submit test --input in.jsonl --detach").stdout.strip()
    collect, output = f"submit test --job {job} --output out.jsonl", shell.folder / "out.jsonl"
    output.touch()
    for _ in range(2):
        size, submit = output.stat().st_size, shell.start(collect)
        until(
            lambda size=size, submit=submit: output.stat().st_size > size or submit.poll() is not None,
            every=0,
        )
        with suppress(psutil.NoSuchProcess):
            submit.send_signal(signal.SIGINT)
        submit.wait()
    shell(collect)
    assert sorted_numbers(shell.output()) == list(range(1000))


def test_a_stage_that_runs_code_leaves_the_memory_limit_of_a_users_tests_alone(shell):
    shell.pipeline({"handler": "same"}, {"execute": {}})
    before = resource.getrlimit(resource.RLIMIT_DATA)
    assert run_pipeline(shell.folder / "pipeline.yaml", numbers(1)) == numbers(1)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_an_output_that_cannot_be_written_is_reported_and_the_run_resumes(shell):
    shell.pipeline({"handler": "same"})
    shell.input(numbers(3))
    assert "is the Pipeline" in shell(RUN.replace("out.jsonl", "pipeline.yaml"), 2).stderr
    assert "No space left" in shell(RUN.replace("out.jsonl", "/dev/full"), 2).stderr
    piped = shell.start(RUN.replace("out.jsonl", "-"), stdout=subprocess.PIPE)
    piped.stdout.close()
    assert piped.wait() == 141
    assert "resuming" in shell(RUN).stderr
    assert sorted_numbers(shell.output()) == [0, 1, 2]


def test_the_crawl_example_makes_an_index_that_can_be_searched(tmp_path, monkeypatch, capfd):
    monkeypatch.syspath_prepend(ROOT / "examples/crawl")
    from demo import STANDARD_LIBRARY, demo

    assert demo(STANDARD_LIBRARY / "asyncio", tmp_path) == 0
    assert "/queues.py" in capfd.readouterr().out
    assert len((tmp_path / "index.jsonl").read_text().splitlines()) == len(
        list(STANDARD_LIBRARY.glob("asyncio/*.py"))
    )


def test_an_output_file_that_was_edited_between_two_runs_is_left_alone(shell):
    shell.pipeline({"handler": "obey"})
    shell.input([*numbers(3), {"n": 3, "mend": True}])
    shell(run := "run pipeline.yaml --input in.jsonl --output out.jsonl", status=1)
    shell.open_gate()
    shell("dead retry")
    written = (output := shell.folder / "out.jsonl").read_text()
    for edited in (written.replace(":", ": "), written + '{"mine": 1}\n'):
        output.write_text(edited)
        assert "has changed" in shell(run, status=2).stderr
        assert output.read_text() == edited
    output.write_text(written)
    shell(run)
    assert sorted_numbers(shell.output()) == [0, 1, 2, 3]


@pytest.mark.parametrize("value", ["NO", "01234", "12:30"])
def test_text_that_yaml_would_read_as_something_else_is_refused(shell, value):
    shell.pipeline({"handler": "same", "write": {"set": {"code": "VALUE"}}})
    text = (file := shell.folder / "pipeline.yaml").read_text()
    file.write_text(text.replace("VALUE", value))
    assert "put quotes around it" in shell("validate pipeline.yaml --no-imports", status=2).stderr
    file.write_text(text.replace("VALUE", f'"{value}"'))
    shell("validate pipeline.yaml --no-imports")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["delete-space", "", "--yes"], "an argument is empty"),
        (["dead", "drop", "--space", ""], "the value of --space is empty"),
        ("run pipeline.yaml --fresh --input=", "the value of --input is empty"),
        ("delete-space test --yes --server nats://127.0.0.1:1 --state .tuplegrid/test", "give one"),
        (f"{RUN} --fresh --listen 80x", "cannot listen"),
        ("run pipeline.yaml --fresh --input in.jsonl --output mine.py", "looks like a source file"),
    ],
)
def test_a_slip_in_a_command_is_refused_before_anything_is_removed(shell, arguments, cause):
    shell.pipeline({"handler": "running_count", "stateBy": "key"})
    shell.input([{"n": 1, "key": 0}])
    (shell.folder / "mine.py").touch()
    shell(RUN)
    assert cause in shell(arguments, 2).stderr
    shell(RUN)
    assert shell.output()[0]["count"] == 2
