"""Datasets beside dask.bag, and the other pieces of dataflow: python dataflow.py [PART...]

Dask listens on every interface, so `make bench` runs this in a network namespace with only loopback.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import heapq
import itertools
import logging
import operator
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from harness import HERE, ROUNDS, entry, report, role_of, run_parts, serving, timed

from tuplegrid.testing import local_grid


@contextmanager
def dask_client():
    from distributed import Client

    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None, silence_logs=logging.ERROR):
        import dask.bag

        yield dask.bag


def seconds(name, action, expected, rounds=ROUNDS):
    def checked():
        assert action() == expected

    return report(name, *(timed(checked) for _ in range(rounds)), unit="s")


@contextmanager
def real_text(megabytes):
    """The sources of the standard library and of the installed packages, in eight files."""
    roots = [Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib")]
    sources = itertools.cycle(path for root in roots for path in sorted(root.rglob("*.py")))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(8):
            with Path(folder, f"{number}.txt").open("w") as file:
                while file.tell() < megabytes * 10**6 / 8:
                    file.write(next(sources).read_text(errors="ignore"))
        yield f"{folder}/*.txt"


def word_count():
    """Only the ten most common come back, since Dask is very slow to return a large table."""
    with real_text(200) as files:
        counts = Counter(word for path in Path(files).parent.iterdir() for word in path.read_text().split())
        expected, top = counts.most_common(10), partial(heapq.nlargest, 10, key=operator.itemgetter(1))
        with local_grid() as space:
            words = space.dataset(files=files, progress=False).flat_map(str.split)
            ours = seconds(
                "word count, tuplegrid", lambda: top(words.frequencies().map_partitions(top)), expected
            )
            pairs = words.map(lambda word: (word, 1)).reduce_by_key(operator.add)
            seconds("    with reduce_by_key", lambda: top(pairs.map_partitions(top)), expected)
        with dask_client() as bag:
            theirs = []
            for size in (None, "8MiB"):
                common = bag.read_text(files, size).map(str.split).flatten().frequencies().topk(10, key=1)
                theirs.append(
                    seconds(f"word count, dask.bag, blocksize {size}", common.compute, expected, rounds=1)
                )
    report("    against Dask's better", min(theirs) / ours, unit="x")


def square(n):
    return n * n


def is_odd(n):
    return n % 2


def numbers(count=10**7):
    expected = sum(filter(is_odd, map(square, range(count))))
    with local_grid() as space:
        odd_squares = space.dataset(range(count), progress=False).map(square).filter(is_odd)
        ours = seconds("10 million numbers, tuplegrid", lambda: odd_squares.reduce(operator.add), expected)
    with dask_client() as bag:
        theirs = [
            seconds(
                f"10 million numbers, dask.bag, {parts} partitions",
                lambda parts=parts: (
                    bag.range(count, parts).map(square).filter(is_odd).fold(operator.add).compute()
                ),
                expected,
            )
            for parts in (2, 16)
        ]
    report("    against Dask's better", min(theirs) / ours, unit="x")


def spin(rounds):
    return sum(n * n % 7 for n in range(rounds))


def cpu_bound():
    # In the skewed one, the first tenth of the items has four fifths of the work.
    for name, sizes in [("even", [500_000] * 200), ("skewed", [4_000_000] * 20 + [110_000] * 180)]:
        expected = sum(spin(size) * count for size, count in Counter(sizes).items())
        with local_grid() as space:
            dataset = space.dataset(sizes, progress=False).map(spin)
            assert dataset.sum() == expected
            # In turns, since the machine's speed drifts.
            rounds = [(timed(sum, map(spin, sizes)), timed(dataset.sum)) for _ in range(ROUNDS)]
        report(f"CPU-bound, {name}, a plain loop", *(plain for plain, _ in rounds), unit="s")
        report("    on 2 workers, against that", *(plain / ours for plain, ours in rounds), unit="x")


def matrix(side=4000):
    import numpy as np

    a, b = np.random.default_rng(0).random((2, side, side))
    plain = report("matrix product, one thread", *(timed(np.matmul, a, b) for _ in range(ROUNDS)), unit="s")
    with local_grid() as space:
        report("    storing both", timed(lambda: (space.matrix("a", a), space.matrix("b", b))), unit="s")
        left, right = space.matrix("a"), space.matrix("b")
        ours = report(
            "    on 2 workers", *(timed(left.multiply, right, "c") for _ in range(ROUNDS)), unit="s"
        )
        report("    fetching the product", timed(np.asarray, space.matrix("c")), unit="s")
        np.testing.assert_allclose(space.matrix("c"), a @ b)
    report("    against one thread", plain / ours, unit="x")


def rate(name, stages, count, make=entry):
    with serving(*stages) as (space, _):

        def run(size):
            job = space.submit("bench", map(make, range(size)))
            job.wait()
            return job

        run(count // 10).cancel()
        rates = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            job = run(count)
            rates.append(count / (time.perf_counter() - started))
            assert not list(job.dead_letters())
            job.cancel()
    return report(name, *rates, unit="items/s")


def chain():
    apart = rate("three stages", [{"handler": "stages:same"}] * 3, 300_000)
    report(
        "    chained, against that",
        rate("three chained", [{"chain": ["stages:same"] * 3}], 300_000) / apart,
        unit="x",
    )


def between_stages():
    same, reader = {"handler": "stages:same"}, {"handler": "stages:same", "take": {"from": ["s0"]}}
    rate("a broadcast to two stages", [same | {"write": {"broadcast": True}}, reader, reader], 100_000)
    for count in (1000, 1_000_000):
        rate(f"a gather of {count:,}", [same, {"handler": "stages:count", "gather": {}}], count)
    by_key = {"handler": "stages:count", "gather": {"by": "key"}}
    rate(
        "a gather of 200,000 by 10,000 keys",
        [same, by_key],
        200_000,
        lambda n: entry(n) | {"key": n % 10_000},
    )
    for keys, count in [(1, 300), (1000, 5000)]:
        stateful = {"handler": "stages:running_count", "stateBy": "key"}
        rate(
            f"state for {keys:,} key(s)", [stateful], count, lambda n, keys=keys: entry(n) | {"key": n % keys}
        )


MASTER = """
import sys
from tuplegrid.testing import local_grid
with local_grid() as space:
    {action}
"""


def peak_memory(action):
    peaks = Counter()
    master = psutil.Popen(
        [sys.executable, "-c", MASTER.format(action=action)], cwd=HERE, stderr=subprocess.DEVNULL
    )
    while master.poll() is None:
        with suppress(psutil.Error):
            for each in [master, *master.children(recursive=True)]:
                role = "master" if each is master else role_of(each)
                peaks[role] = max(peaks[role], each.memory_info().rss / 2**20)
        time.sleep(0.05)
    assert master.returncode == 0
    return peaks


def memory():
    def counting_words(megabytes):
        with real_text(megabytes) as files:
            return peak_memory(f"space.dataset(files={files!r}).flat_map(str.split).frequencies().count()")

    def iterating(count):
        return peak_memory(f"for _ in space.dataset(str(n) for n in range({count})).map(str.encode): pass")

    for name, small, large in [
        ("a word count of 100 MB and 1 GB", counting_words(100), counting_words(1000)),
        ("iterating 3 and 30 million items", iterating(3 * 10**6), iterating(3 * 10**7)),
    ]:
        print(name)
        for role in ("master", "supervisor", "runner"):
            report(
                f"    {role}: {small[role]:.0f} MiB, then {large[role]:.0f} MiB",
                large[role] / small[role],
                unit="x",
            )


if __name__ == "__main__":
    # Dask last: once it has run here, a plain loop in this process is slower.
    run_parts([cpu_bound, matrix, chain, between_stages, memory, word_count, numbers])
