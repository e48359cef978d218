"""Where a matrix's elements are among its tiles. All of it is pure."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuplegrid_space.structures.chunks import Header

_SIDE = 500

Region = tuple[range, range]
Window = tuple[slice, slice]


class Overlap(NamedTuple):
    """Of one tile and a region."""

    number: int
    shape: tuple[int, int]
    in_tile: Window
    in_region: Window


def cut(length: int, size: int) -> list[range]:
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def tile_for(rows: int, columns: int) -> tuple[int, int]:
    """A narrow matrix gets longer tiles, of about the same size."""
    height = max(min(rows, _SIDE**2 // max(min(columns, _SIDE), 1)), 1)
    return height, max(min(columns, _SIDE**2 // min(height, _SIDE)), 1)


class Tiling(Header):
    shape: tuple[int, int]
    tile: tuple[int, int]
    dtype: str

    def along(self, axis: int, tiles: int = 1) -> list[range]:
        return cut(self.shape[axis], self.tile[axis] * tiles)

    def locate(self, parts: tuple[Any, ...]) -> tuple[Region, tuple[Any, ...]]:
        """The rectangle that holds all that two indexes mean, and the index of that within it."""
        spans, within = [], []
        for part, length in zip(parts, self.shape, strict=True):
            chosen = range(length)[part if isinstance(part, slice) else operator.index(part)]
            ends = [chosen] if isinstance(chosen, int) else [*chosen[:1], *chosen[-1:]]
            spans.append(range(min(ends), max(ends) + 1) if ends else range(0))
            within.append(0 if isinstance(chosen, int) else slice(None, None, chosen.step))
        return (spans[0], spans[1]), tuple(within)

    def overlaps(self, region: Region) -> Iterator[Overlap]:
        axes = []
        for span, length, side in zip(region, self.shape, self.tile, strict=True):
            axis = []
            for start in range(span.start // side * side, span.stop, side):
                low, high = max(start, span.start), min(start + side, span.stop)
                windows = slice(low - start, high - start), slice(low - span.start, high - span.start)
                axis.append((start // side, min(side, length - start), *windows))
            axes.append(axis)
        across = math.ceil(self.shape[1] / self.tile[1])
        for row, column in itertools.product(*axes):
            shape, in_tile, in_region = zip(row[1:], column[1:], strict=True)
            yield Overlap(row[0] * across + column[0], shape, in_tile, in_region)  # type: ignore[arg-type]
