"""Datasets: lazy collections whose steps are fused into one pass over each partition."""

from __future__ import annotations

import asyncio
import copy
import functools
import itertools
import operator
import os
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from tuplegrid_space import filing
from tuplegrid_space.compute import partitions, passes, shuffle
from tuplegrid_space.compute.partitions import Partition
from tuplegrid_space.compute.passes import Step
from tuplegrid_space.compute.progress import Progress
from tuplegrid_space.entry import Entry, Fields
from tuplegrid_space.errors import Invalid
from tuplegrid_space.template import Template

if TYPE_CHECKING:
    from tuplegrid_space.sync import Space

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K", bound=Hashable)

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_NONE: Any = object()


@dataclass(frozen=True, repr=False, eq=False)
class Dataset(Generic[T]):
    """Each action runs it anew, from its source. Order is kept, except by the steps that work by key."""

    _space: Space
    _source: Callable[[], Iterable[Partition]]
    _attributes: Fields
    _progress: bool
    _steps: tuple[Step, ...] = ()

    def map_partitions(self, function: Callable[[Iterator[T]], Iterable[U]]) -> Dataset[U]:
        """`function` is given an iterator over each partition. Items stream through all steps, one by one."""
        return self._then(iter, _checked(function))

    def map(self, function: Callable[[T], U]) -> Dataset[U]:
        return self._then(partial(_map, _checked(function)))

    def filter(self, function: Callable[[T], object]) -> Dataset[T]:
        return self._then(partial(_filter, _checked(function)))

    def flat_map(self, function: Callable[[T], Iterable[U]]) -> Dataset[U]:
        return self.map(function)._then(itertools.chain.from_iterable)

    def reduce_by_key(self: Dataset[tuple[K, U]], function: Callable[[U, U], U]) -> Dataset[tuple[K, U]]:
        """Of (key, value) pairs, one for each key. `function` must be associative."""
        return self._by_key(partial(shuffle.reduced, _checked(function)), function)

    def group_by(self, key: Callable[[T], K]) -> Dataset[tuple[K, list[T]]]:
        return self._by_key(partial(shuffle.grouped, _checked(key)), operator.iadd)

    def frequencies(self) -> Dataset[tuple[T, int]]:
        """Each distinct item, with how often it occurs."""
        return self._by_key(shuffle.counted, operator.add)

    def reduce(self, function: Callable[[T, T], T], *, default: T = _NONE) -> T:
        """`function` must be associative, since it also joins the partitions' results. For any other, use `fold`."""
        with closing(self._then(partial(_reduced, _checked(function)))._pass("reduce")) as partials:
            result = _reduced(function, itertools.chain.from_iterable(partials))
        if not result and default is _NONE:
            raise Invalid("an empty dataset cannot be reduced without a `default`")
        return result[0] if result else default

    def fold(self, function: Callable[[U, T], U], combine: Callable[[U, U], U], initial: U) -> U:
        """Each partition is folded from its own copy of `initial`, and `combine` joins their results."""
        folded: Dataset[U] = self._then(partial(_folded, _checked(function), initial))
        return folded.reduce(combine, default=initial)

    def count(self) -> int:
        return sum(self._then(_count)._pass("count"))

    def sum(self) -> Any:
        return sum(self._then(sum)._pass("sum"))

    def collect(self) -> list[T]:
        return list(self)

    def take(self, count: int) -> list[T]:
        """The first few. The rest of the work is cancelled."""
        if not isinstance(count, int) or count < 0:
            raise Invalid(f"take needs a count of 0 or more, not {count!r}")
        with closing(self._then(partial(_first, count))._pass("take")) as parts:
            return _first(count, itertools.chain.from_iterable(parts))

    def __iter__(self) -> Iterator[T]:
        with closing(self._then(list)._pass("collect")) as parts:
            for part in parts:
                yield from part

    def write(self, kind: str | None = None) -> int:
        """Write the items into the space, and return their number. None is written until all have been made."""
        written = 0
        for _, data, _ in shuffle.spooled(self._then(partial(_drafted, kind))._pass("write")):
            drafts = msgspec.json.decode(data, type=list[filing.Drafts])
            self._space.run_async(lambda space, drafts=drafts: space.write_drafts(drafts))  # type: ignore[misc]
            written += sum(len(each.entries) for each in drafts)
        return written

    def _then(self, *steps: Step) -> Dataset[Any]:
        return replace(self, _steps=(*self._steps, *steps))

    def _by_key(self, locally: Step, merge: Callable[[Any, Any], Any]) -> Dataset[Any]:
        before = self._then(locally, shuffle.bucketed)
        return replace(
            self,
            _source=lambda: shuffle.repartitioned(before._pass("by key")),
            _steps=(shuffle.unbucketed, partial(shuffle.reduced, merge)),
        )

    def _pass(self, action: str) -> Generator[Any, None, None]:
        progress = Progress(action, self._progress)
        return passes.run(self._space, self._attributes, self._steps, self._source(), progress)


def dataset_of(
    space: Space,
    source: Any,
    *,
    files: Files | None = None,
    encoding: str = "utf-8",
    partition_size: int | None = None,
    progress: bool = True,
    attributes: Fields | None = None,
) -> Dataset[Any]:
    if (source is None) == (files is None):
        raise Invalid("a dataset needs either a source (an iterable or a template) or `files`")
    if partition_size is not None and (
        files is not None or not isinstance(partition_size, int) or partition_size < 1
    ):
        raise Invalid(
            f"partition_size is 1 or more items, not {partition_size!r}, and does not apply to files"
        )
    make = partial(Dataset, space, _attributes=attributes or {}, _progress=progress)
    if files is not None:
        return make(partial(partitions.of_lines, partitions.find_files(files), encoding))
    if isinstance(source, Template) or (isinstance(source, type) and issubclass(source, Entry)):
        return make(lambda: partitions.of_items(space.contents(source), partition_size))
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise Invalid(
            f"a dataset is of an iterable or a template, not a {type(source).__name__}; a path goes in `files`"
        )
    return make(
        partial(
            partitions.of_items, _Once(source) if isinstance(source, Iterator) else source, partition_size
        )
    )


class _Once:
    """A second action would find an iterator empty, and give a wrong answer in silence."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = [items]

    def __iter__(self) -> Iterator[Any]:
        if not self._items:
            raise Invalid(
                "this dataset's source is an iterator, which an earlier action has used up; give it a list"
            )
        return self._items.pop()


def _checked(function: T) -> T:
    if not callable(function) or asyncio.iscoroutinefunction(function):
        raise Invalid(f"a step of a dataset needs a plain function, not {function!r}")
    return function


# With the built-in map and filter, a function that raises StopIteration would cut its partition short.
def _map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    return (function(item) for item in items)


def _filter(function: Callable[[Any], object], items: Iterable[Any]) -> Iterator[Any]:
    return (item for item in items if function(item))


def _reduced(function: Callable[[T, T], T], items: Iterable[T]) -> list[T]:
    remaining = iter(items)
    return [functools.reduce(function, remaining, first) for first in itertools.islice(remaining, 1)]


def _folded(function: Callable[[U, T], U], initial: U, items: Iterable[T]) -> list[U]:
    return [functools.reduce(function, items, copy.deepcopy(initial))]


def _count(items: Iterable[Any]) -> int:
    return sum(1 for _ in items)


def _first(count: int, items: Iterable[T]) -> list[T]:
    return list(itertools.islice(items, count))


def _drafted(kind: str | None, items: Iterable[Any]) -> list[tuple[int, bytes]]:
    return [(0, msgspec.json.encode(filing.draft(items, kind, None, 0)))]
