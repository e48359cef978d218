"""What the tests share: waiting for conditions, and real workers and commands in real processes."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import msgspec
import psutil
import yaml

from tuplegrid import Space
from tuplegrid_space.keys import new_id
from tuplegrid_worker.plan import assignments, route
from tuplegrid_worker.tether import Tethered
from tuplegrid_worker.validation import to_pipeline

TESTS = Path(__file__).parent
ROOT = TESTS.parent
TUPLEGRID = str(Path(sys.executable).with_name("tuplegrid"))


def until(condition, timeout=60, every=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(every)
    return result


def document(stages, name="test", **spec):
    stages = [{"name": f"s{i}", **stage} for i, stage in enumerate(stages)]
    for stage in stages:
        if ":" not in stage.get("handler", ":"):
            stage["handler"] = f"handlers:{stage['handler']}"
    return {
        "apiVersion": "tuplegrid.dev/v1alpha1",
        "kind": "Pipeline",
        "metadata": {"name": name},
        "spec": {"stages": stages, **spec},
    }


def numbers(count):
    return [{"n": n} for n in range(count)]


def sorted_numbers(results):
    return sorted(result["n"] for result in results)


def read_lines(path):
    """The complete lines of a file that may be growing."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def store_of(space):
    return space._inner.store


def all_keys(space):
    """Every key in the bucket, removed ones whose marker is still there included."""
    bucket = store_of(space).bucket
    info = space._run(bucket.link.api(f"STREAM.INFO.{bucket.stream}", {"subjects_filter": ">"}))
    return sorted(subject.removeprefix(bucket.prefix) for subject in info["state"].get("subjects", {}))


def leftovers(space):
    return [key for key in all_keys(space) if key.startswith(("e.", "b.", "n.turn"))]


class Scratch:
    """A folder in which handlers note their calls, and wait for gates to open."""

    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"SCRATCH": str(folder), "PYTHONPATH": str(TESTS)}
        self.env.pop("TUPLEGRID_URL", None)

    def calls(self, **fields):
        return [call for call in read_lines(self.folder / "calls") if fields.items() <= call.items()]

    def open_gate(self):
        (self.folder / "gate").touch()


class Grid(Scratch):
    """Workers started one by one, with no scaler to interfere."""

    def __init__(self, url, folder, name=None):
        super().__init__(folder)
        self.url = url
        self.space = Space.connect(name or new_id(), url)
        self.workers = []

    def define(self, *stages, **spec):
        self.pipeline = to_pipeline(document(stages, space=self.space.name, **spec))
        self.space._run(
            store_of(self.space).update_catalog(lambda c: c.with_route("test", route(self.pipeline)))
        )

    def start(self, stage=0, ready=True, **env):
        replica, assignment = new_id(), msgspec.json.encode(assignments(self.pipeline)[stage]).decode()
        env = self.env | {
            "TUPLEGRID_URL": self.url,
            "TUPLEGRID_STAGE": assignment,
            "TUPLEGRID_REPLICA": replica,
            **env,
        }
        worker = Tethered([sys.executable, "-m", "tuplegrid_worker"], env=env)
        self.workers.append(worker)
        if ready:
            until(lambda: replica in [report.replica for report in self.stage(stage).reports])
        return worker

    def run(self, *stages, **spec):
        self.define(*stages, **spec)
        return [self.start(stage) for stage in range(len(stages))]

    def submit(self, entries, **options):
        return self.space.submit("test", entries, **options)

    def results(self, entries):
        return list(self.submit(entries).results(timeout=90))

    def failures(self, entries):
        job = self.submit(entries)
        assert job.wait(120)
        return list(job.dead_letters())

    def status(self):
        return self.space.status()

    def stage(self, stage=0):
        return self.status().pipelines[0].stages[stage]

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.space.close()


class Shell(Scratch):
    """The installed command, in a folder of its own."""

    def __init__(self, folder):
        super().__init__(folder)
        self.started = []

    def pipeline(self, *stages, **spec):
        (self.folder / "pipeline.yaml").write_text(yaml.safe_dump(document(stages, **spec)))

    def input(self, entries, name="in.jsonl"):
        (self.folder / name).write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    def output(self):
        return read_lines(self.folder / "out.jsonl")

    def __call__(self, arguments, status=0, stdin="", **env):
        command = [TUPLEGRID, *(arguments.split() if isinstance(arguments, str) else arguments)]
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.env | env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def start(self, arguments, **options):
        with (self.folder / "log").open("a") as log:
            options = {"stderr": log, "text": True} | options
            self.started.append(
                psutil.Popen([TUPLEGRID, *arguments.split()], cwd=self.folder, env=self.env, **options)
            )
        return self.started[-1]

    def log(self):
        return (self.folder / "log").read_text()

    def serve(self):
        """Start `run` with no input, and return it with its URL."""
        process = self.start("run pipeline.yaml")
        until(lambda: "serving" in self.log())
        return process, (self.folder / ".tuplegrid/test/url").read_text().strip()

    def close(self):
        for process in self.started:
            if process.poll() is None:
                process.kill()
                process.wait()


class Service:
    """`tuplegrid server` for a NATS that is running."""

    token = "a token"

    def __init__(self, shell, url):
        shell.env |= {"TUPLEGRID_URL": url, "TUPLEGRID_TOKEN": self.token}
        shell.start("server --external")
        self.address = until(lambda: re.search(r"(http://\S+)/metrics", shell.log()))[1]

    def open(self, path, body=None, token=token):
        try:
            return urlopen(Request(self.address + path, body, {"Authorization": f"Bearer {token}"}))
        except HTTPError as refusal:
            return refusal

    def of(self, space):
        def call(path, body=None, status=200):
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            with self.open(f"/v1/spaces/{space}/{path}", data) as response:
                answer = json.load(response)
            assert response.status == status, answer
            return answer

        return call
