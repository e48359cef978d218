"""Handlers for the tests. Most note each call in a file, and do what the entry tells them to."""

import asyncio
import ctypes
import json
import multiprocessing
import os
import signal
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

from tuplegrid import Context, Entry, Reject, Retry, Template

SCRATCH = Path(os.environ.get("SCRATCH", "."))


class Item(Entry):
    n: int
    code: str = ""
    price: float | None = None


class Doc(Entry, index=("status",)):
    n: int
    status: str = "new"


class Pdf(Doc):
    pages: int = 1


def note(entry, context=None, **more):
    more |= {"attempt": context.attempt, "id": context.entry_id, "stage": context.stage} if context else {}
    with (SCRATCH / "calls").open("a") as calls:
        calls.write(json.dumps({"n": entry.get("n"), "pid": os.getpid(), "at": time.time(), **more}) + "\n")


def same(entry):
    return entry


async def same_async(entry):
    return entry


def obey(entry: dict, context: Context):
    note(entry, context)
    time.sleep(entry.get("sleep", context.params.get("sleep", 0)))
    while (entry.get("gated") or context.params.get("gated")) and not (SCRATCH / "gate").exists():
        time.sleep(0.01)
    if context.attempt <= entry.get("fail", 0):
        raise ValueError(entry.get("message", "told to fail"))
    if entry.get("mend") and not (SCRATCH / "gate").exists():
        raise Reject("not mended yet")
    match entry.get("do"):
        case "reject":
            raise Reject("told to")
        case "defer" if not (SCRATCH / "gate").exists():
            raise Retry(after=0.05)
        case "segfault":
            ctypes.string_at(0)
        case "kill worker":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        case "hold the GIL":
            ctypes.PyDLL(None).sleep(entry["seconds"])
        case "exit":
            raise SystemExit(3)
        case "unserialisable":
            return {"it": object()}
        case "number":
            return 7
        case "huge":
            return {"text": "x" * 257 * 2**20}
        case "print":
            print("\x1b[2Jchatter")
    if entry.get("sleep"):
        note(entry, woke=True)
    return entry


async def obey_async(entry: dict, context: Context):
    note(entry, context)
    await asyncio.sleep(entry.get("sleep", 0))
    time.sleep(entry.get("block", 0))
    while entry.get("gated") and not (SCRATCH / "gate").exists():
        await asyncio.sleep(0.01)
    if entry.get("sleep") or entry.get("block"):
        note(entry, woke=True)
    return entry


def odd_only(entry):
    return entry if entry["n"] % 2 else None


def fan_out(entry):
    reused = {}
    for reused["n"] in range(entry["n"]):
        yield reused


async def fan_out_async(entry):
    for n in range(entry["n"]):
        yield {"n": n}


def typed(item: "Item") -> Item:
    return Item(n=item.n + 1, code=item.code, price=item.price)


def describe(doc: Doc):
    return {"n": doc.n, "class": type(doc).__name__}


def unchanged(doc: Doc):
    return doc


def batched(entries: list[dict]):
    if any(entry.get("fail") for entry in entries):
        raise ValueError("one of these is bad")
    return [entry | {"batch": len(entries)} for entry in entries]


def with_params(entry, context: Context):
    return entry | context.params | {"env": os.environ.get("GREETING")}


def halve(entry):
    """A cycle: each entry becomes two, until they are small."""
    size = entry["size"]
    return [{"size": size // 2, "step": "split"}] * 2 if size > 1 else {"size": 1, "step": "done"}


def spend(entry, context: Context):
    ticket = context.space.take(Template.of("Ticket"), timeout=10)
    context.space.write({"n": entry["n"]}, kind="Audit")
    return obey(entry, context) | ticket


async def spend_async(entry, context: Context):
    ticket = await context.space.take(Template.of("Ticket"), timeout=10)
    await context.space.write({"n": entry["n"]}, kind="Audit")
    return obey(entry, context) | ticket


def consult(entry, context: Context):
    note(entry)
    with context.space as space:
        space.write(entry, kind="Audit")
        return entry | space.read(Template.of("Settings"))


def linger(entry, context: Context):
    """For a cluster, where no folder is shared: notes its call in the space, and waits for a gate there."""
    space = context.space.space
    space.write({"n": entry["n"], "pod": os.environ["HOSTNAME"]}, kind="Call")
    space.read(Template.of("Gate"), timeout=None if entry.get("gated") else 0)
    return entry | {"attempt": context.attempt}


def age(entry):
    """Seconds since the worker's process, and so its container, started."""
    started = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[19])
    return {"age": time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK")}


def hog(entry):
    return entry | {"size": len(b"x" * entry.get("bytes", 0))}


def needs_two(entry, other):
    return entry


def stamp(entry, context: Context):
    return entry | {"by": context.stage}


def total(entries: Iterator[dict], context: Context):
    note({}, context)
    numbers = [entry["n"] for entry in entries]
    while context.params.get("gated") and not (SCRATCH / "gate").exists():
        time.sleep(0.01)
    if context.attempt <= context.params.get("fail", 0):
        raise ValueError("told to fail")
    return {"key": context.key, "count": len(numbers), "n": sum(numbers)}


async def total_async(items: AsyncIterator[Item], context: Context):
    numbers = [item.n async for item in items]
    return {"key": context.key, "count": len(numbers), "n": sum(numbers)}


class Sale(Entry):
    customer: int
    region: str = "north"
    member: bool = False
    folder: Path = Path("/sales")


def count_sales(sale: Sale, context: Context):
    context.state["count"] = context.state.get("count", 0) + 1
    return {"key": context.key, "count": context.state["count"], "region": sale.region}


def sales_total(sales: Iterator[Sale], context: Context):
    return {"key": context.key, "count": len(list(sales))}


def note_aside(entry, context: Context):
    context.space.write(entry, kind="Aside")
    return entry


def running_count(entry, context: Context):
    context.state["count"] = context.state.get("count", 0) + 1
    if entry.get("numbered"):
        context.state[5] = 1
    if entry.get("forget"):
        context.state.clear()
    return obey(entry, context) | context.state


def pairs(items: Iterator[Item]):
    for first, second in zip(items, items, strict=False):
        yield {"n": first.n + second.n}


def add(entry, context: Context):
    return entry | {"n": entry["n"] + context.params["amount"]}


def sum_of_squares(entry, context: Context):
    return {"n": context.space.space.dataset(range(entry["n"])).map(lambda n: n * n).sum()}


async def sum_of_squares_async(entry, context: Context):
    await context.space.space.dictionary("asked").set(entry["n"], True)
    return {"n": await context.space.space.dataset(range(entry["n"])).map(lambda n: n * n).sum()}


def fan_out_and_submit(entry, context: Context):
    """More than one batch holds, in a commit that also starts another job."""
    if entry.get("child"):
        return [{"n": 7}]
    assert not context.space.space.job(context.job).done()
    context.space.submit("test", {"child": True})
    return [{"n": n, "fill": "x" * 5000} for n in range(2000)]


def end_a_child(entry):
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    child.start()
    while child.is_alive():
        child.terminate()
        child.join(0.1)
    return {"status": child.exitcode}


_kept = []


def keep_the_transaction(entry, context: Context):
    _kept.append(context.space)
    _kept[0].write(entry, kind="Aside")


def use_up_params(entry, context: Context):
    return {"n": context.params["numbers"].pop()}


def yield_or_return(entry):
    if entry["n"] % 2:
        return entry
    yield entry


def to_doc(entry):
    return Doc(**entry)


def read_twice(entries: Iterable[dict]):
    return {"n": sum(entry["n"] for entry in entries), "count": len(list(entries))}
