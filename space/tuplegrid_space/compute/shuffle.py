"""Brings equal keys together. Workers reduce locally and sort their keys into buckets; the master keeps those
in a temporary file, unopened, and sends each bucket's parts to one worker.
"""

from __future__ import annotations

import pickle
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from numbers import Number
from operator import itemgetter
from typing import Any
from zlib import crc32

from tuplegrid_space.compute.partitions import PARTITION_BYTES, Partition
from tuplegrid_space.compute.shipping import dumps

_BUCKETS = 256


def stable_hash(key: Hashable) -> int:
    """Unlike `hash`, the same in every process. Keys of other types share one bucket, which is slow but right."""
    match key:
        case str():
            return crc32(key.encode(errors="surrogatepass"))
        case bytes():
            return crc32(key)
        case Number():
            return hash(key) if key == key else 0
        case tuple():
            return hash(tuple(map(stable_hash, key)))
        case frozenset():
            return sum(map(stable_hash, key))
    return 0


def reduced(
    function: Callable[[Any, Any], Any], pairs: Iterable[tuple[Any, Any]]
) -> Iterable[tuple[Any, Any]]:
    totals: dict[Any, Any] = {}
    for key, value in pairs:
        totals[key] = function(totals[key], value) if key in totals else value
    return totals.items()


def grouped(key: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[tuple[Any, list[Any]]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.items()


def counted(items: Iterable[Any]) -> Iterable[tuple[Any, int]]:
    return Counter(items).items()


def bucketed(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[int, bytes]]:
    buckets: dict[int, dict[Any, Any]] = defaultdict(dict)
    for key, value in pairs:
        buckets[stable_hash(key) % _BUCKETS][key] = value
    return [(bucket, dumps(contents)) for bucket, contents in buckets.items()]


def unbucketed(parts: Iterable[bytes]) -> Iterator[tuple[Any, Any]]:
    for part in parts:
        yield from pickle.loads(part).items()


def spooled(batches: Iterable[Iterable[tuple[int, bytes]]]) -> Iterator[tuple[int, bytes, float]]:
    """Once all have come, each with its share of the whole: by bucket, and within one in their order."""
    # A nameless database stays in memory while it is small, and goes with the process however that ends.
    with closing(sqlite3.connect("", check_same_thread=False)) as spool:
        spool.executescript("CREATE TABLE parts (bucket, data); CREATE INDEX by_bucket ON parts (bucket)")
        for batch in batches:
            spool.executemany("INSERT INTO parts VALUES (?, ?)", batch)
        (total,) = spool.execute("SELECT sum(length(data)) FROM parts").fetchone()
        for bucket, data in spool.execute("SELECT bucket, data FROM parts ORDER BY bucket, rowid"):
            yield bucket, data, len(data) / total


def repartitioned(batches: Iterable[Iterable[tuple[int, bytes]]]) -> Iterator[Partition]:
    parts: list[bytes] = []
    size, share = 0, 0.0
    for _, bucket in groupby(spooled(batches), itemgetter(0)):
        for _, data, fraction in bucket:
            parts.append(data)
            size, share = size + len(data), share + fraction
        if size >= PARTITION_BYTES or share >= 1 / 16:
            yield dumps(parts), share
            parts, size, share = [], 0, 0
    if parts:
        yield dumps(parts), share
