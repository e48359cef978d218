"""NumPy arrays in the space, cut into square tiles. An Array is stored as a Matrix of one row."""

from __future__ import annotations

import asyncio
import itertools
import math
import operator
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tuplegrid_space.errors import Invalid
from tuplegrid_space.keys import new_id
from tuplegrid_space.structures.chunks import Chunks, Header

try:
    import numpy as np
except ImportError:
    raise Invalid("Array and Matrix need NumPy: pip install 'tuplegrid[numpy]'") from None

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from tuplegrid_space.compute.dataset import Dataset
    from tuplegrid_space.sync import Space

_TILE_SIDE = 500
_TILES_AT_ONCE = 4
_BLOCK_TILES = 4
"""A task of a multiplication makes a block of at most this many tiles a side: the larger, the less is read."""

Region = tuple[range, range]
Window = tuple[slice, slice]


class _Layout(Header):
    shape: tuple[int, int]
    tile: tuple[int, int]
    dtype: str


def _cut(length: int, size: int) -> list[range]:
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


class _Tiled:
    _dimensions: ClassVar[int]

    def __init__(
        self, space: Space, name: str, layout: _Layout | None = None, published: bool = True
    ) -> None:
        self._published = published
        self.name = name
        self._space = space
        self._chunks = Chunks(space._inner, type(self).__name__, name, _Layout)
        if not (layout := layout or space._run(self._chunks.header())[1]):
            raise Invalid(
                f"the space has no {type(self).__name__} named {name!r}; give its values, or a shape"
            )
        self._layout = layout
        self.shape: tuple[int, ...] = layout.shape[-self._dimensions :]
        self.dtype = np.dtype(layout.dtype)

    @classmethod
    def named(
        cls,
        space: Space,
        name: str,
        values: ArrayLike | None,
        shape: int | tuple[int, ...] | None,
        dtype: DTypeLike | None,
    ) -> Self:
        if values is None and shape is None:
            return cls(space, name)
        given = None if values is None else np.asarray(values, dtype)
        wanted = (shape,) if isinstance(shape, int) else shape
        if given is not None and wanted not in (None, given.shape):
            raise Invalid(f"the values have the shape {given.shape}, not {wanted}")
        if given is not None:
            wanted, dtype = given.shape, given.dtype
        made = cls._unpublished(space, name, wanted or (), dtype)
        with made._publishing(filled=given is not None):
            if given is not None:
                made[...] = given
        return made

    @classmethod
    def _unpublished(cls, space: Space, name: str, shape: tuple[int, ...], dtype: DTypeLike | None) -> Self:
        if len(shape) != cls._dimensions or min(shape) < 0:
            raise Invalid(f"{cls.__name__} has {cls._dimensions} dimension(s), so {shape} is no shape for it")
        if (kind := np.dtype(dtype)).kind not in "biufc":
            raise Invalid(f"{cls.__name__} holds numbers or booleans, not {kind}")
        rows, columns = map(int, (1, *shape)[-2:])
        # A narrow one gets longer tiles, of about the same size.
        height = max(min(rows, _TILE_SIDE**2 // max(min(columns, _TILE_SIDE), 1)), 1)
        width = max(min(columns, _TILE_SIDE**2 // min(height, _TILE_SIDE)), 1)
        return cls(
            space, name, _Layout([new_id()], (rows, columns), (height, width), kind.str), published=False
        )

    @contextmanager
    def _publishing(self, filled: bool) -> Iterator[None]:
        run, (generation,) = self._space._run, self._layout.generations
        seen, _ = run(self._chunks.header())
        try:
            yield
        except BaseException:
            run(self._chunks.discard(generation))
            raise
        tiles = sum(1 for _ in self._tiles(self._locate(...)[0])) if filled else 0
        run(self._chunks.publish(seen, self._layout, tiles))
        self._published = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._space, self.name, self._layout, self._published)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def delete(self) -> None:
        self._space._run(self._chunks.delete())

    def _locate(self, index: Any) -> tuple[Region, tuple[Any, ...]]:
        """The rectangle that holds all that an index means, and the index of that within it."""
        parts = () if index is Ellipsis else index if isinstance(index, tuple) else (index,)
        if len(parts) > self._dimensions:
            raise IndexError(f"{self!r} has no {len(parts)} dimensions")
        parts = (*[0] * (2 - self._dimensions), *parts, *[slice(None)] * (self._dimensions - len(parts)))
        spans, within = [], []
        for part, length in zip(parts, self._layout.shape, strict=True):
            chosen = range(length)[part if isinstance(part, slice) else operator.index(part)]
            if isinstance(chosen, int):
                spans.append(range(chosen, chosen + 1))
            else:
                spans.append(
                    range(min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]) + 1) if chosen else range(0)
                )
            within.append(0 if isinstance(chosen, int) else slice(None, None, chosen.step))
        return (spans[0], spans[1]), tuple(within)

    def _tiles(self, region: Region) -> Iterator[tuple[int, tuple[int, int], Window, Window]]:
        """Each tile in a region: its number and shape, and where the two overlap, in the tile and in the region."""
        axes = []
        for span, length, side in zip(region, self._layout.shape, self._layout.tile, strict=True):
            axis = []
            for start in range(span.start // side * side, span.stop, side):
                low, high = max(start, span.start), min(start + side, span.stop)
                windows = slice(low - start, high - start), slice(low - span.start, high - span.start)
                axis.append((start // side, min(side, length - start), *windows))
            axes.append(axis)
        across = math.ceil(self._layout.shape[1] / self._layout.tile[1])
        for row, column in itertools.product(*axes):
            yield row[0] * across + column[0], (row[1], column[1]), (row[2], column[2]), (row[3], column[3])

    def _for_each(self, steps: Iterable[Awaitable[None]]) -> None:
        async def work(remaining: Iterator[Awaitable[None]]) -> None:
            for step in remaining:
                await step

        async def all_steps(remaining: Iterator[Awaitable[None]]) -> None:
            await asyncio.gather(*(work(remaining) for _ in range(_TILES_AT_ONCE)))
            if self._published:
                await self._chunks.check(self._layout.generations[0])

        self._space._run(all_steps(iter(steps)))

    def __getitem__(self, index: Any) -> Any:
        """Takes whole numbers and slices, and returns a copy."""
        region, within = self._locate(index)
        values = np.zeros([len(span) for span in region], self.dtype)

        async def read(number: int, shape: tuple[int, int], in_tile: Window, in_region: Window) -> None:
            if data := (await self._chunks.read(self._layout.generations[0], number)).data:
                values[in_region] = np.frombuffer(data, self.dtype).reshape(shape)[in_tile]

        self._for_each(itertools.starmap(read, self._tiles(region)))
        return values[within]

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        """It is atomic for each tile, so writers of different elements never undo each other."""
        region, within = self._locate(index)
        if any(isinstance(part, slice) and part.step != 1 for part in within):
            raise Invalid("a slice that is assigned to cannot have a step")
        extent = [len(span) for span in region]
        shape = tuple(length for length, part in zip(extent, within, strict=True) if isinstance(part, slice))
        try:
            fitted = np.broadcast_to(np.asarray(values, self.dtype), shape).reshape(extent)
        except ValueError as error:
            raise Invalid(
                f"values of the shape {np.shape(values)} do not fit the shape {shape}: {error}"
            ) from None
        self._for_each(self._write(*tile, fitted) for tile in self._tiles(region))

    async def _write(
        self, number: int, shape: tuple[int, int], in_tile: Window, in_region: Window, values: NDArray[Any]
    ) -> None:
        chunks, (generation,) = self._chunks, self._layout.generations
        if values[in_region].shape == shape:
            return await chunks.add(
                generation, number, np.ascontiguousarray(values[in_region]).data.cast("B")
            )
        while True:
            seen, data = await chunks.read(generation, number)
            data = data or bytearray(math.prod(shape) * self.dtype.itemsize)
            np.frombuffer(data, self.dtype).reshape(shape)[in_tile] = values[in_region]
            if await chunks.write(seen, memoryview(data)):
                return None


class Array(_Tiled):
    _dimensions = 1

    def dataset(self) -> Dataset[Any]:
        """Its elements, as Python numbers. Workers read them from the space."""
        spans = _cut(len(self), self._layout.tile[1])
        return self._space.dataset(spans, partition_size=1).flat_map(lambda s: self[_slice(s)].tolist())

    def __iter__(self) -> Iterator[Any]:
        for span in _cut(len(self), self._layout.tile[1]):
            yield from self[_slice(span)]


class Matrix(_Tiled):
    _dimensions = 2

    def rows(self) -> Dataset[NDArray[Any]]:
        """Workers read them from the space."""
        spans = _cut(self.shape[0], self._layout.tile[0])
        return self._space.dataset(spans, partition_size=1).flat_map(lambda s: self[_slice(s)])

    def columns(self) -> Dataset[NDArray[Any]]:
        spans = _cut(self.shape[1], self._layout.tile[1])
        return self._space.dataset(spans, partition_size=1).flat_map(lambda s: self[:, _slice(s)].T)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for span in _cut(len(self), self._layout.tile[0]):
            yield from self[_slice(span)]

    def multiply(self, other: Matrix, into: str) -> Matrix:
        """The matrix product, made on the grid in blocks. It appears under that name once it is whole."""
        if not isinstance(other, Matrix) or self.shape[1] != other.shape[0]:
            raise Invalid(
                f"cannot multiply {self!r} by {other!r}: that must be a Matrix of {self.shape[1]} rows"
            )
        shape, dtype = (self.shape[0], other.shape[1]), np.result_type(self.dtype, other.dtype)
        product = Matrix._unpublished(self._space, into, shape, dtype)
        sides = zip(shape, product._layout.tile, strict=True)
        blocks = list(itertools.product(*(_cut(length, side * _BLOCK_TILES) for length, side in sides)))
        with product._publishing(filled=True):
            work = self._space.dataset(blocks, partition_size=1).map(partial(_multiply, self, other, product))
            list(work._then(list)._pass("multiply"))
        return product


def _multiply(left: Matrix, right: Matrix, product: Matrix, block: Region) -> None:
    (height, width), (depth, breadth) = left._layout.tile, right._layout.tile
    total = np.zeros([len(span) for span in block], product.dtype)
    for rows, inner, columns in itertools.product(
        _cut(len(block[0]), height * _BLOCK_TILES),
        _cut(left.shape[1], min(width, depth) * _BLOCK_TILES),
        _cut(len(block[1]), breadth * _BLOCK_TILES),
    ):
        here = _slice(rows), _slice(columns)
        total[here] += (
            left[_slice(block[0][here[0]]), _slice(inner)] @ right[_slice(inner), _slice(block[1][here[1]])]
        )
    product[_slice(block[0]), _slice(block[1])] = total
