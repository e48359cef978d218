"""One pass of a dataset over its partitions. Each is a call, so the stages that take calls do the scheduling."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tuplegrid_space import compute, limits
from tuplegrid_space.compute.master import Master, NoTaker, result_of
from tuplegrid_space.compute.partitions import Partition
from tuplegrid_space.compute.progress import Progress
from tuplegrid_space.compute.shipping import ship
from tuplegrid_space.entry import Fields
from tuplegrid_space.errors import Invalid

if TYPE_CHECKING:
    from tuplegrid_space.sync import Space

Step = Callable[[Any], Any]

_WINDOW_BYTES = 32 * 2**20
"""Of partitions on the grid, and of results that wait for an earlier one."""
_FIRST_WINDOW, _LEAST_WINDOW, _MOST_WINDOW = 32, 4, 256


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
        yield from (_apply(steps, partition) for partition, _ in partitions)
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
    window, weight = _FIRST_WINDOW, 1
    while True:
        calls, size = [], 0
        while (
            sent - yielded < window and size < _WINDOW_BYTES // 16 and (following := next(partitions, None))
        ):
            partition, shares[sent] = following
            limits.PARTITION_SIZE.check(len(partition))
            calls.append(master.call(sent, function, ship(((partition,), {}))))
            sent, size, weight = sent + 1, size + len(calls[-1]), max(weight, len(calls[-1]))
            window = min(window, max(_WINDOW_BYTES // weight, _LEAST_WINDOW))
        if calls:
            space._run(master.send(calls, apart=True))
        elif sent == yielded:
            return
        for outcome in space._run(master.receive(wait=not calls)):
            if "result" not in outcome:
                result_of(outcome)  # raises now, without waiting for those before it
            arrived[outcome["id"]] = outcome
            progress.advance(shares.pop(outcome["id"]))
            weight = max(weight, len(outcome["result"]))
            window = min(max(_WINDOW_BYTES // weight, _LEAST_WINDOW), _MOST_WINDOW)
        progress.show(len(shares))
        while yielded in arrived:
            yield result_of(arrived.pop(yielded))
            yielded += 1
