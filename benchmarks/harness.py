"""What the benchmarks share."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from tuplegrid import Space
from tuplegrid_worker.tether import Tethered

HERE = Path(__file__).parent
BIN = Path(sys.executable).parent
ROUNDS = 3


def entry(n):
    """About 100 bytes as JSON."""
    return {"n": n, "url": f"https://example.org/pages/{n:012d}", "status": "new", "note": "x" * 16}


def sized(size):
    filler = os.urandom(size // 2).hex()[: size - 20]
    return lambda n: {"n": n, "text": filler}


def until(condition, every=0.01):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(every)


def timed(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def median_ms(action, times=300):
    return 1000 * statistics.median(timed(action, n) for n in range(times))


def report(name, *values, unit=""):
    """The median of the rounds, and their range."""

    def show(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"

    spread = f"({show(min(values))} to {show(max(values))})" if len(values) > 1 else ""
    print(f"{name:<62}{show(statistics.median(values)):>10} {unit} {spread}", flush=True)
    return statistics.median(values)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def process(*command, **options):
    quiet = {
        "stdout": subprocess.DEVNULL,
        "stderr": None if os.environ.get("VERBOSE") else subprocess.DEVNULL,
    }
    child = Tethered([str(part) for part in command], **{"cwd": HERE, **quiet, **options})
    try:
        yield child.process
    finally:
        child.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(3)
        child.kill()
        child.wait()


def write_pipeline(folder, stages, url=None, paused=False):
    stages = [{"name": f"s{position}", **stage} for position, stage in enumerate(stages)]
    document = {
        "apiVersion": "tuplegrid.dev/v1alpha1",
        "kind": "Pipeline",
        "metadata": {"name": "bench"},
        "spec": {"stages": stages, "paused": paused},
    }
    (Path(folder) / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(HERE), "TUPLEGRID_URL": url or ""}}


@contextmanager
def serving(*stages, url=None, paused=False):
    """`tuplegrid run` on default settings, by default with its own server. Yields a Space and the process."""
    with (
        tempfile.TemporaryDirectory() as folder,
        process(
            BIN / "tuplegrid", "run", "pipeline.yaml", **write_pipeline(folder, stages, url, paused)
        ) as run,
    ):
        own_url = Path(folder) / ".tuplegrid/bench/url"
        until(lambda: url or own_url.exists())
        with Space.connect("bench", url or own_url.read_text()) as space:

            def is_ready():
                pipelines = space.status().pipelines
                return pipelines and (paused or all(stage.replicas for stage in pipelines[0].stages))

            until(is_ready)
            yield space, run


def role_of(child):
    words = " ".join(child.cmdline())
    roles = {
        "tuplegrid_worker.runner": "runner",
        "-m tuplegrid_worker ": "supervisor",
        "nats-server": "nats-server",
        "tuplegrid run": "tuplegrid run",
    }
    return next((role for sign, role in roles.items() if sign in words), None)


def run_parts(parts, *arguments):
    """Those named on the command line, or all."""
    for part in parts:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part(*arguments)
