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
from tuplegrid_space.structures.chunks import Chunks
from tuplegrid_space.structures.tiling import Overlap, Region, Tiling, as_slice, cut, tile_for

try:
    import numpy as np
except ImportError:
    raise Invalid("Array and Matrix need NumPy: pip install 'tuplegrid[numpy]'") from None

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from tuplegrid_space.compute.dataset import Dataset
    from tuplegrid_space.sync import Space

_TILES_AT_ONCE = 4
_BLOCK_TILES = 4
"""A task of a multiplication makes a block of at most this many tiles a side: the larger, the less is read."""


class _Tiled:
    _dimensions: ClassVar[int]

    def __init__(self, space: Space, name: str, tiling: Tiling | None = None, published: bool = True) -> None:
        self._published = published
        self.name = name
        self._space = space
        self._chunks = Chunks(space._inner.store, type(self).__name__, name, Tiling)
        if not (tiling := tiling or space._run(self._chunks.header())[1]):
            raise Invalid(
                f"the space has no {type(self).__name__} named {name!r}; give its values, or a shape"
            )
        self._tiling = tiling
        self.shape: tuple[int, ...] = tiling.shape[-self._dimensions :]
        self.dtype = np.dtype(tiling.dtype)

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
        wanted = None if shape is None else tuple(map(operator.index, np.atleast_1d(shape)))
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
        return cls(
            space,
            name,
            Tiling([new_id()], (rows, columns), tile_for(rows, columns), kind.str),
            published=False,
        )

    @contextmanager
    def _publishing(self, filled: bool) -> Iterator[None]:
        run, (generation,) = self._space._run, self._tiling.generations
        seen, _ = run(self._chunks.header())
        try:
            yield
        except BaseException:
            run(self._chunks.discard(generation))
            raise
        tiles = len(self._tiling.along(0)) * len(self._tiling.along(1)) if filled else 0
        run(self._chunks.publish(seen, self._tiling, tiles))
        self._published = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._space, self.name, self._tiling, self._published)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def delete(self) -> None:
        self._space._run(self._chunks.delete(self._tiling.generations[0]))

    def _locate(self, index: Any) -> tuple[Region, tuple[Any, ...]]:
        parts = () if index is Ellipsis else index if isinstance(index, tuple) else (index,)
        if len(parts) > self._dimensions:
            raise IndexError(f"{self!r} has no {len(parts)} dimensions")
        parts = (*[0] * (2 - self._dimensions), *parts, *[slice(None)] * (self._dimensions - len(parts)))
        return self._tiling.locate(parts)

    def _for_each(self, steps: Iterable[Awaitable[None]]) -> None:
        async def work(remaining: Iterator[Awaitable[None]]) -> None:
            for step in remaining:
                await step

        async def all_steps(remaining: Iterator[Awaitable[None]]) -> None:
            await asyncio.gather(*(work(remaining) for _ in range(_TILES_AT_ONCE)))
            if self._published:
                await self._chunks.check(self._tiling.generations[0])

        self._space._run(all_steps(iter(steps)))

    def __getitem__(self, index: Any) -> Any:
        """Takes whole numbers and slices, and returns a copy."""
        region, within = self._locate(index)
        values = np.zeros([len(span) for span in region], self.dtype)

        async def read(tile: Overlap) -> None:
            if data := (await self._chunks.read(self._tiling.generations[0], tile.number)).data:
                values[tile.in_region] = np.frombuffer(data, self.dtype).reshape(tile.shape)[tile.in_tile]

        self._for_each(map(read, self._tiling.overlaps(region)))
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
        self._for_each(self._write(tile, fitted) for tile in self._tiling.overlaps(region))

    async def _write(self, tile: Overlap, values: NDArray[Any]) -> None:
        number, shape, in_tile, in_region = tile
        chunks, (generation,) = self._chunks, self._tiling.generations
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
        spans = self._tiling.along(1)
        return self._space.dataset(spans, partition_size=1).flat_map(lambda s: self[as_slice(s)].tolist())

    def __iter__(self) -> Iterator[Any]:
        for span in self._tiling.along(1):
            yield from self[as_slice(span)]


class Matrix(_Tiled):
    _dimensions = 2

    def rows(self) -> Dataset[NDArray[Any]]:
        """Workers read them from the space."""
        spans = self._tiling.along(0)
        return self._space.dataset(spans, partition_size=1).flat_map(lambda s: self[as_slice(s)])

    def columns(self) -> Dataset[NDArray[Any]]:
        spans = self._tiling.along(1)
        return self._space.dataset(spans, partition_size=1).flat_map(lambda s: self[:, as_slice(s)].T)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for span in self._tiling.along(0):
            yield from self[as_slice(span)]

    def multiply(self, other: Matrix, into: str) -> Matrix:
        """The matrix product, made on the grid in blocks. It appears under that name once it is whole."""
        if not isinstance(other, Matrix) or self.shape[1] != other.shape[0]:
            raise Invalid(
                f"cannot multiply {self!r} by {other!r}: that must be a Matrix of {self.shape[1]} rows"
            )
        shape, dtype = (self.shape[0], other.shape[1]), np.result_type(self.dtype, other.dtype)
        product = Matrix._unpublished(self._space, into, shape, dtype)
        blocks = list(itertools.product(*(product._tiling.along(axis, _BLOCK_TILES) for axis in (0, 1))))
        with product._publishing(filled=True):
            work = self._space.dataset(blocks, partition_size=1).map(partial(_multiply, self, other, product))
            list(work._then(list)._pass("multiply"))
        return product


def _multiply(left: Matrix, right: Matrix, product: Matrix, block: Region) -> None:
    (height, width), (depth, breadth) = left._tiling.tile, right._tiling.tile
    total = np.zeros([len(span) for span in block], product.dtype)
    for rows, inner, columns in itertools.product(
        cut(len(block[0]), height * _BLOCK_TILES),
        cut(left.shape[1], min(width, depth) * _BLOCK_TILES),
        cut(len(block[1]), breadth * _BLOCK_TILES),
    ):
        here = as_slice(rows), as_slice(columns)
        total[here] += (
            left[as_slice(block[0][here[0]]), as_slice(inner)]
            @ right[as_slice(inner), as_slice(block[1][here[1]])]
        )
    product[as_slice(block[0]), as_slice(block[1])] = total
