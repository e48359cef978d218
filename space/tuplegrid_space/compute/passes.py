"""One pass of a dataset over its partitions. Each is a call, so the stages that take calls do the scheduling."""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from tuplegrid_space import compute, limits
from tuplegrid_space.compute.master import Master, NoTaker, result_of
from tuplegrid_space.compute.partitions import Partition
from tuplegrid_space.compute.progress import Progress
from tuplegrid_space.compute.shipping import ship
from tuplegrid_space.entry import Fields
from tuplegrid_space.errors import Invalid

if TYPE_CHECKING:
    from tuplegrid_space.sync import Space

T = TypeVar("T")
Step = Callable[[Any], Any]

_WINDOW_BYTES = 16 * 2**20
"""Of partitions on the grid, and of results that wait for an earlier one; but at least two for each slot."""
_FIRST_WINDOW, _MOST_WINDOW = 32, 256
_SEND_BYTES, _SEND_SECONDS = 2 * 2**20, 0.02
_stopped: ContextVar[threading.Event | None] = ContextVar("stopped", default=None)


def until(stopped: threading.Event, action: Callable[[], T]) -> T:
    """For an action in a thread, which nothing else can interrupt."""
    _stopped.set(stopped)
    return action()


def _check_wanted() -> None:
    if (stopped := _stopped.get()) and stopped.is_set():
        raise asyncio.CancelledError


def _apply(steps: Sequence[Step], partition: bytes) -> Any:
    value = pickle.loads(partition)
    for step in steps:
        value = step(value)
    return value


def run(
    space: Space,
    attributes: Fields,
    steps: Sequence[Step],
    partitions: Iterable[Partition],
    progress: Progress,
) -> Generator[Any, None, None]:
    """The result of each partition, in their order."""
    try:
        function = ship(partial(_apply, steps))
    except Exception as error:
        raise Invalid(f"a function of the dataset cannot be sent to the grid: {error}") from error
    if not (master := _master(space, attributes)):
        for partition, _ in partitions:
            _check_wanted()
            yield _apply(steps, partition)
        return
    try:
        yield from _results(space, master, function, iter(partitions), progress)
    finally:
        progress.clear()
        space._clean_up(master.end())


def _master(space: Space, attributes: Fields) -> Master | None:
    """None where the caller must do the work: it holds a slot that the calls may need, or nobody else would."""
    if compute.running_in == "execute":
        return None
    try:
        return space.run_async(lambda inner: Master(inner, **attributes).start())
    except NoTaker:
        if compute.running_in != "handler":
            raise
        return None


def _results(
    space: Space, master: Master, function: str, partitions: Iterator[Partition], progress: Progress
) -> Iterator[Any]:
    shares: dict[int, float] = {}
    arrived: dict[int, Fields] = {}
    sent = yielded = 0
    most, heaviest = _FIRST_WINDOW, 1
    while True:
        _check_wanted()
        least, send_by = 2 + 2 * space._run(master.slots()), time.monotonic() + _SEND_SECONDS
        calls: list[msgspec.Raw] = []
        while sent - yielded < max(min(_WINDOW_BYTES // heaviest, most), least) and (
            following := next(partitions, None)
        ):
            partition, shares[sent] = following
            limits.PARTITION_SIZE.check(len(partition))
            calls.append(master.call(sent, function, ship(((partition,), {}))))
            sent, heaviest = sent + 1, max(heaviest, len(calls[-1]))
            if sum(map(len, calls)) > _SEND_BYTES or time.monotonic() > send_by:
                break
        if calls:
            space._run(master.send(calls, apart=True))
        elif sent == yielded:
            return
        for outcome in space._run(master.receive(wait=not calls)):
            if "result" not in outcome:
                result_of(outcome)  # raises now, without waiting for those before it
            arrived[outcome["id"]] = outcome
            progress.advance(shares.pop(outcome["id"]))
            most, heaviest = _MOST_WINDOW, max(heaviest, len(outcome["result"]))
        progress.show(len(shares))
        while yielded in arrived:
            yield result_of(arrived.pop(yielded))
            yielded += 1
