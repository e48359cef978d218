"""The benchmarks' handlers."""

import time
from collections.abc import Iterator

from tuplegrid import Context, Entry


class Page(Entry, index=("n",)):
    """Indexed on a field that is unique, so that no two entries can share a key."""

    n: int
    url: str
    status: str
    note: str


def same(entry):
    return entry


async def same_async(entry):
    return entry


def page(entry: Page):
    return entry


def work(entry):
    started = time.monotonic()
    time.sleep(entry["seconds"])
    return {"started": started, "ended": time.monotonic()}


def count(entries: Iterator[dict]):
    return {"count": sum(1 for _ in entries)}


def running_count(entry, context: Context):
    context.state["count"] = context.state.get("count", 0) + 1
    return context.state


def nothing(entry):
    return None
