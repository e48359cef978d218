"""Every interface and size, on one server and on three: python wide.py [one|three] [PART...]"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import psutil
import uvloop
from harness import BIN, entry, free_port, process, report, role_of, serving, sized, timed, until

from tuplegrid import AsyncSpace, Space, Template, Unavailable
from tuplegrid.server.binary import find_server
from tuplegrid.testing import local_server

SIZES = {"100 B": 100, "10 kB": 10**4, "1 MB": 10**6, "50 MB": 5 * 10**7}
ANY, SAME = Template.of("Sample"), {"handler": "stages:same"}


@contextmanager
def three_servers():
    ports = [(free_port(), free_port()) for _ in range(3)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for number, (port, route) in enumerate(ports):
            routes = [f"nats://127.0.0.1:{other}" for _, other in ports]
            config = {
                "server_name": f"n{number}",
                "listen": f"127.0.0.1:{port}",
                "jetstream": {"store_dir": f"{folder}/{number}", "sync_interval": "always"},
                "cluster": {"name": "bench", "listen": f"127.0.0.1:{route}", "routes": routes},
            }
            (file := Path(folder, f"{number}.conf")).write_text(json.dumps(config))
            stack.enter_context(process(find_server(), "--config", file))
        url = ",".join(f"nats://127.0.0.1:{port}" for port, _ in ports)
        until(lambda: is_up(url), every=0.5)
        yield url


def is_up(url):
    try:
        Space.connect("probe", url).close()
    except Unavailable:
        return False
    return True


def ms(action, times):
    return 1000 * statistics.median(timed(action) for _ in range(times))


def interfaces(url):
    """One write, and one take, through each."""
    port, env = (
        free_port(),
        os.environ | {"TUPLEGRID_URL": url, "TUPLEGRID_TOKEN": "t", "TUPLEGRID_SPACE": "sizes"},
    )
    service = process(BIN / "tuplegrid", "server", "--external", "--listen", f"127.0.0.1:{port}", env=env)
    with (
        Space.connect("sizes", url) as space,
        service,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
    ):
        other, http = AsyncSpace.connect("sizes", url), HTTPConnection("127.0.0.1", port)
        time.sleep(3)

        def post(path, body):
            http.request("POST", f"/v1/spaces/sizes/{path}", body, {"Authorization": "Bearer t"})
            response = http.getresponse()
            assert response.status == 200
            return json.load(response)

        def command(name, stdin=None):
            subprocess.run(
                [BIN / "tuplegrid", name, "Sample"], input=stdin, env=env, capture_output=True, check=True
            )

        for label, size in SIZES.items():
            sample = sized(size)(0)
            line = json.dumps(sample).encode()
            body = b'{"entries": [{"kind": "Sample", "fields": %b}]}' % line
            ways = {
                "sync": (lambda s=sample: space.write(s, kind="Sample"), lambda: space.take(ANY)["n"]),
                "async": (
                    lambda s=sample: loop.run(other.write(s, kind="Sample")),
                    lambda: loop.run(other.take(ANY))["n"],
                ),
                "HTTP": (
                    lambda body=body: post("write", body),
                    lambda: post("commit", json.dumps({"hold": post("take", '{"kind": "Sample"}')["hold"]})),
                ),
                "command": (lambda line=line: command("write", line), lambda: command("take")),
            }
            for way, actions in ways.items():
                times = 3 if way == "command" or size > 10**6 else 20 if size > 10**4 else 100
                for verb, action in zip(("write", "take"), actions, strict=True):
                    report(f"{verb} of {label}, {way}", ms(action, times), unit="ms")
        loop.run(other.close())


def features(url):
    with Space.connect("features", url) as space:

        def transfer():
            with space.transaction() as transaction:
                transaction.write(transaction.take(ANY), kind="Sample")

        space.write(entry(0), kind="Sample")
        report("a transaction that takes and writes", ms(transfer, 100), unit="ms")
        with space.notify(ANY) as listener:
            report(
                "a write, until notified",
                ms(lambda: (space.write({}, kind="Sample"), listener.get()), 100),
                unit="ms",
            )
        space.write_many(map(entry, range(count := 10**6)), kind="Many")
        many, few = Template.of("Many"), Template.of("Many", n=7)
        report("count of a million", ms(lambda: space.count(many), 20), unit="ms")
        report("count by a field that is not indexed", count / timed(space.count, few), unit="entries/s")
        report("contents", count / timed(lambda: sum(1 for _ in space.contents(many))), unit="entries/s")
        report(
            "a query", count / timed(lambda: sum(1 for _ in space.query(many, timeout=0))), unit="entries/s"
        )
        with tempfile.TemporaryDirectory() as folder:
            env = {
                "env": os.environ | {"TUPLEGRID_URL": url},
                "cwd": folder,
                "check": True,
                "capture_output": True,
            }
            for words in ("backup features file", "delete-space features --yes", "restore file"):
                seconds = timed(
                    lambda words=words: subprocess.run([BIN / "tuplegrid", *words.split()], **env)
                )
                report(f"`tuplegrid {words}`, a million entries", seconds, unit="s")
    with Space.connect("features", url) as space:
        report("clear", count / timed(space.clear, many), unit="entries/s")
        shared = space.dictionary("shared")
        report("a dictionary: change", ms(lambda: shared.change("n", lambda n: n + 1, 0), 100), unit="ms")
        report("    get", ms(lambda: shared["n"], 100), unit="ms")
        report("    update", 20_000 / timed(shared.update, dict.fromkeys(range(20_000), 1)), unit="keys/s")
        report("    copy", 20_000 / timed(shared.copy), unit="keys/s")
        data = os.urandom(200 * 10**6)

        def write():
            with space.stream("data").open("wb") as file:
                file.write(data)

        report("a data stream: write", 200 / timed(write), unit="MB/s")
        report("    read", 200 / timed(space.stream("data").open().read), unit="MB/s")


def through(space, make, count):
    """Seconds from the first write until all results have been read."""
    started = time.perf_counter()
    assert sum(1 for _ in space.submit("bench", map(make, range(count))).results()) == count
    return time.perf_counter() - started


def by_size(space):
    for (label, size), count in zip(SIZES.items(), (200_000, 10_000, 100, 3), strict=True):
        through(space, sized(size), max(count // 10, 1))
        seconds = through(space, sized(size), count)
        report(
            f"three stages, {label}: {count * size / seconds / 10**6:.1f} MB/s",
            count / seconds,
            unit="items/s",
        )


def sizes(url):
    with serving(*[SAME] * 3, url=url) as (space, _):
        by_size(space)


def stages(url):
    for length in (1, 20):
        with serving(*[SAME] * length, url=url) as (space, _):
            through(space, entry, 10_000)
            report(f"{length} stage(s)", 100_000 / through(space, entry, 100_000), unit="items/s")
            report("    a lone entry", ms(lambda space=space: through(space, entry, 1), 30), unit="ms")


def many_jobs(space, count=1000):
    async def one(inner):
        job = await inner.submit("bench", map(entry, range(10)))
        return [result async for result in job.results()]

    async def all_at_once(inner):
        assert all(await asyncio.gather(*(one(inner) for _ in range(count))))

    return count / timed(space.run_async, all_at_once)


def jobs(url):
    gather = {"handler": "stages:count", "gather": {}}
    for name, last in [("three stages", SAME), ("two stages and a gather", gather)]:
        with serving(SAME, SAME, last, url=url) as (space, _):
            report(f"1,000 jobs of 10 entries at once, {name}", many_jobs(space), unit="jobs/s")


def backlog(url, count=5 * 10**6):
    stage = {"handler": "stages:nothing", "watermarks": {"high": count}}
    with serving(stage, url=url, paused=True) as (space, _):
        started = time.perf_counter()
        job = space.submit("bench", map(entry, range(count)))
        report("a backlog of 5 million: fed", count / (time.perf_counter() - started), unit="items/s")
        report("    status", ms(space.status, 20), unit="ms")
        servers = [
            each for each in psutil.Process().children(recursive=True) if role_of(each) == "nats-server"
        ]
        report("    a server's memory", max(each.memory_info().rss for each in servers) / 2**20, unit="MiB")
    with serving(stage, url=url) as (space, _):
        report("    drained", count / timed(space.job(job.id).wait), unit="items/s")


if __name__ == "__main__":
    parts = [interfaces, features, sizes, stages, jobs, backlog]
    setups = {"one": local_server, "three": three_servers}
    for name in [name for name in setups if name in sys.argv] or setups:
        print(f"{name} server(s)")
        for part in [part for part in parts if part.__name__ in sys.argv] or parts:
            with setups[name]() as url:
                part(url)
