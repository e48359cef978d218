"""Entries through three no-op stages, beside other task queues: python pipeline.py [PART...]"""

import importlib
import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import (
    BIN,
    ROUNDS,
    entry,
    free_port,
    median_ms,
    process,
    report,
    role_of,
    run_parts,
    serving,
    sized,
    timed,
    until,
    write_pipeline,
)
from redis import Redis
from stages import Page

THREE = [{"handler": "stages:same"}] * 3
peer_rates = {}


def peers():
    os.environ["REDIS_PORT"] = str(port := free_port())
    for name, count in [("taskiq", 8000), ("dramatiq", 4000), ("celery", 2000)]:
        peer = importlib.import_module(f"peers.with_{name}")
        program, *arguments = peer.WORKER.split()
        with (
            process("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""),
            process(BIN / program, *arguments),
        ):
            time.sleep(4)
            redis = Redis("127.0.0.1", port)

            def lone(n, peer=peer, redis=redis):
                peer.send([entry(n)])
                assert redis.blpop("done", 4)

            def backlog(count, make=entry, peer=peer, redis=redis):
                peer.send(map(make, range(count)))
                until(lambda: redis.llen("done") == count)
                redis.delete("done")

            backlog(200)
            peer_rates[name] = report(
                name, *(count / timed(backlog, count) for _ in range(ROUNDS)), unit="items/s"
            )
            report(f"{name}, a lone entry", median_ms(lone, 100), unit="ms")
            for label, size, count in (
                [("10 kB", 10**4, 4000), ("1 MB", 10**6, 100)] if name == "taskiq" else ()
            ):
                report(f"{name}, {label}", count / timed(backlog, count, sized(size)), unit="items/s")


def measure_rate(name, stages, make, count, compare=True):
    with serving(*stages) as (space, _):
        rates = []
        for size in [count // 10] + [count] * ROUNDS:
            started = time.perf_counter()
            job = space.submit("bench", map(make, range(size)))
            job.wait()
            rates.append(size / (time.perf_counter() - started))
            assert sum(1 for _ in job.results(dict)) == size
    rate = report(f"tuplegrid, {name}", *rates[1:], unit="items/s")
    if peer_rates and compare:
        report("    against the fastest peer", rate / max(peer_rates.values()), unit="x")


def packed():
    measure_rate("sync handlers", THREE, entry, 300_000)
    measure_rate("async handlers", [{"handler": "stages:same_async"}] * 3, entry, 300_000)


def larger():
    measure_rate("10 kB", THREE, sized(10**4), 6000, compare=False)
    measure_rate("1 MB", THREE, sized(10**6), 100, compare=False)


def unpacked():
    steps = ["new", "one", "two", "done"]
    stages = [
        {
            "handler": "stages:page",
            "take": {"kind": "Page", "where": {"status": steps[i]}},
            "write": {"set": {"status": steps[i + 1]}},
        }
        for i in range(3)
    ]
    measure_rate("packing impossible", stages, lambda n: Page(**entry(n)), 12_000)


def latency():
    with serving(*THREE) as (space, _):
        waits = []

        def lone(n):
            started = time.perf_counter()
            results = space.submit("bench", entry(n)).results()
            next(results)
            waits.append(time.perf_counter() - started)
            assert not list(results)

        median_ms(lone)
        report("tuplegrid, a lone entry", 1000 * sorted(waits)[len(waits) // 2], unit="ms")


def slots():
    for seconds, count in [(0.01, 4000), (1, 40)]:
        with serving({"handler": "stages:work", "concurrency": 2, "scale": {"min": 2, "max": 2}}) as (
            space,
            _,
        ):
            until(lambda space=space: space.status().pipelines[0].stages[0].replicas == 2)
            calls = list(space.submit("bench", [{"seconds": seconds}] * count).results())
            start, end = min(call["started"] for call in calls), max(call["started"] for call in calls)
            busy = sum(min(call["ended"], end) - call["started"] for call in calls)
            report(
                f"slot time in {seconds:g} s handlers, 4 slots under backlog",
                100 * busy / (4 * (end - start)),
                unit="%",
            )


def run_on_file(count, watch=lambda _: None):
    with tempfile.TemporaryDirectory() as folder:
        with (Path(folder) / "in").open("w") as lines:
            lines.writelines(json.dumps(entry(n)) + "\n" for n in range(count))
        command = [BIN / "tuplegrid", "run", "pipeline.yaml", "--input", "in", "--output", "out"]
        started = time.perf_counter()
        run = psutil.Popen(command, stderr=subprocess.DEVNULL, **write_pipeline(folder, THREE))
        while run.poll() is None:
            watch(run)
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        assert (Path(folder) / "out").read_bytes().count(b"\n") == count
    return seconds


def startup():
    report("`tuplegrid run` on one entry, start to exit", *(run_on_file(1) for _ in range(5)), unit="s")
    report("`tuplegrid run` on a million lines, start to exit", run_on_file(1_000_000), unit="s")


def memory():
    peaks = {}
    for count in (100_000, 1_000_000):

        def watch(run, count=count):
            with suppress(psutil.Error):
                for child in [run, *run.children(recursive=True)]:
                    key = (role_of(child), count)
                    peaks[key] = max(peaks.get(key, 0), child.memory_info().rss / 2**20)

        run_on_file(count, watch)
    for role in ("tuplegrid run", "supervisor", "runner", "nats-server"):
        small, large = peaks[role, 100_000], peaks[role, 1_000_000]
        report(f"peak memory of {role}: {small:.0f} MiB, then {large:.0f} MiB", large / small, unit="x")


def resident(processes, measure):
    return sum(getattr(each.memory_full_info(), measure) for each in processes) / 2**20


def idle():
    for handler in ("same", "same_async"):
        with serving({"handler": f"stages:{handler}"}) as (space, run):
            list(space.submit("bench", entry(0)).results())
            (supervisor,) = [
                child for child in psutil.Process(run.pid).children() if role_of(child) == "supervisor"
            ]
            worker = [supervisor, *supervisor.children(recursive=True)]
            time.sleep(2)
            before = sum(sum(each.cpu_times()[:2]) for each in worker)
            time.sleep(10)
            report(
                f"an idle worker of {handler}, CPU",
                10 * (sum(sum(each.cpu_times()[:2]) for each in worker) - before),
                unit="%",
            )
            report("    resident memory, summed over its processes", resident(worker, "rss"), unit="MiB")
            report("    with shared pages apportioned (PSS)", resident(worker, "pss"), unit="MiB")


if __name__ == "__main__":
    run_parts([peers, packed, larger, unpacked, latency, slots, startup, memory, idle])
