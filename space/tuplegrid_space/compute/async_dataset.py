"""Datasets for async code: a shell over the sync ones, whose sources and functions are sync anyway."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from tuplegrid_space.compute import passes
from tuplegrid_space.compute.dataset import Dataset

T = TypeVar("T")
P = ParamSpec("P")


def _lazy(method: Callable[Concatenate[Any, P], Dataset[Any]]) -> Callable[Concatenate[Any, P], AsyncDataset]:
    return lambda self, /, *args, **kwargs: AsyncDataset(method(self._inner, *args, **kwargs))


def _threaded(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    async def call(self: AsyncDataset, /, *args: P.args, **kwargs: P.kwargs) -> T:
        stopped = threading.Event()
        try:
            return await asyncio.to_thread(
                passes.until, stopped, partial(method, self._inner, *args, **kwargs)
            )
        finally:
            stopped.set()

    return call


@dataclass(frozen=True)
class AsyncDataset:
    """Its actions are awaited. Each runs in a thread, since a source may block."""

    _inner: Dataset[Any]

    map_partitions = _lazy(Dataset.map_partitions)
    map = _lazy(Dataset.map)
    filter = _lazy(Dataset.filter)
    flat_map = _lazy(Dataset.flat_map)
    reduce_by_key = _lazy(Dataset.reduce_by_key)
    group_by = _lazy(Dataset.group_by)
    frequencies = _lazy(Dataset.frequencies)
    reduce = _threaded(Dataset.reduce)
    fold = _threaded(Dataset.fold)
    count = _threaded(Dataset.count)
    sum = _threaded(Dataset.sum)
    collect = _threaded(Dataset.collect)
    take = _threaded(Dataset.take)
    write = _threaded(Dataset.write)

    async def __aiter__(self) -> AsyncIterator[Any]:
        parts = self._inner._then(list)._pass("collect")
        while (part := await asyncio.to_thread(next, parts, None)) is not None:
            for item in part:
                yield item
