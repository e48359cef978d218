"""The space's own operations, through the sync API: python space.py [PART...]"""

import asyncio
import multiprocessing
import statistics
import threading
import time
from itertools import count

from harness import ROUNDS, entry, median_ms, report, run_parts, timed
from stages import Page

from tuplegrid import AsyncSpace, Entry, Space
from tuplegrid.testing import local_server


class Document(Entry, index=("status",)):
    n: int
    url: str
    status: str
    note: str


names = (f"space{n}" for n in count())


def documents(how_many, cls=Document):
    return [cls(**entry(n)) for n in range(how_many)]


def bulk(url):
    with Space.connect(next(names), url) as space:
        entries = documents(10_000)
        report(
            "write_many, 10,000 at a time",
            *(10_000 / timed(space.write_many, entries) for _ in range(10)),
            unit="/s",
        )
        for limit in (100, 1000):
            takes = (
                10_000
                / timed(
                    lambda limit=limit: [space.take_many(Document, limit) for _ in range(10_000 // limit)]
                )
                for _ in range(ROUNDS)
            )
            report(f"take_many, {limit} at a time", *takes, unit="/s")
    with Space.connect(next(names), url) as space:
        report(
            "write_many, each under a key of its own",
            10_000 / timed(space.write_many, documents(10_000, Page)),
            unit="/s",
        )


def single(url):
    with Space.connect(next(names), url) as space, Space.connect(space.name, url) as other:
        report("one write", median_ms(lambda n: space.write(Page(**entry(n)))), unit="ms")
        report("one read by indexed field", median_ms(lambda n: space.read(Page.where(n=n))), unit="ms")
        report("one take by indexed field", median_ms(lambda n: space.take(Page.where(n=n))), unit="ms")
        woken, waits = [], []
        for document in documents(100):
            taker = threading.Thread(
                target=lambda: woken.append(other.take(Document, 10) and time.perf_counter())
            )
            taker.start()
            time.sleep(0.02)
            started = time.perf_counter()
            space.write(document)
            taker.join()
            waits.append(woken[-1] - started)
        report(
            "a blocked take, from the start of the write that wakes it",
            1000 * statistics.median(waits),
            unit="ms",
        )


def crowded(url):
    for cls, template in [
        (Document, lambda _: Document.where(status="new")),
        (Page, lambda n: Page.where(n=n * 3 + 50)),
    ]:
        for size in (1000, 1_000_000):
            with Space.connect(next(names), url) as space:
                for start in range(0, size, 50_000):
                    space.write_many(cls(**entry(n)) for n in range(start, min(start + 50_000, size)))
            with Space.connect(space.name, url) as space:
                where = f"among {size:,}, {'packed' if cls is Document else 'a key each'}"
                report(f"a first take {where}", 1000 * timed(space.take, template(-1)), unit="ms")
                report(
                    f"repeated takes {where}",
                    median_ms(lambda n, s=space, t=template: s.take(t(n))),
                    unit="ms",
                )


def take_for_a_while(name, url, start, taken):
    with Space.connect(name, url) as space:
        start.wait()
        deadline, mine = time.monotonic() + 5, 0
        while time.monotonic() < deadline:
            mine += space.take(Document.where(status="new")) is not None
        taken.put(mine)


def contended(url):
    processes = multiprocessing.get_context("spawn")
    for clients in (1, 16):
        with Space.connect(next(names), url) as space:
            space.write_many(documents(20_000))
        start, taken = processes.Barrier(clients), processes.Queue()
        takers = [
            processes.Process(target=take_for_a_while, args=(space.name, url, start, taken))
            for _ in range(clients)
        ]
        for taker in takers:
            taker.start()
        report(f"{clients} client(s) taking by one template", sum(taken.get() for _ in takers) / 5, unit="/s")


def concurrent(url):
    async def writes():
        async with AsyncSpace.connect(next(names), url) as space:
            started = time.perf_counter()
            await asyncio.gather(*map(space.write, documents(5000)))
            report("async writes, 5,000 at once", 5000 / (time.perf_counter() - started), unit="/s")

    asyncio.run(writes())


if __name__ == "__main__":
    with local_server() as url:
        run_parts([bulk, single, concurrent, contended, crowded], url)
