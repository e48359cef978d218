"""Cuts a dataset's source into partitions, each pickled and small enough to hold."""

from __future__ import annotations

import glob
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuplegrid_space import limits
from tuplegrid_space.compute.shipping import dumps
from tuplegrid_space.errors import Invalid

PARTITION_BYTES = 3 * 2**20
_PARTITIONS = 64
"""Enough to even out skew, and few enough to cost nothing."""
_MOST_ITEMS = 100_000
_LEAST_TEXT_BYTES = 16 * 1024

Partition = tuple[bytes, float]
"""An iterable, pickled; and its share of the whole, or 0 if that is not known."""


def of_items(items: Iterable[Any], size: int | None) -> Iterator[Partition]:
    total = len(items) if isinstance(items, Sized) else None
    remaining, done, affordable = iter(items), 0, _MOST_ITEMS if isinstance(items, range) else 1
    while True:
        # Where the length is not known, each is a small share of all that came before.
        count = size or min(math.ceil((total or 2 * done + 1) / _PARTITIONS), affordable)
        part = (
            items[done : done + count]
            if isinstance(items, range)
            else list(itertools.islice(remaining, count))
        )
        if not part:
            return
        done += len(part)
        for data, length in _pickled(part, splittable=not size):
            affordable = min(max(length * PARTITION_BYTES // len(data), 1), _MOST_ITEMS, 16 * count)
            yield data, length / total if total else 0


def _pickled(part: Sequence[Any], splittable: bool) -> Iterator[tuple[bytes, int]]:
    try:
        data = dumps(part)
    except Exception as error:
        raise Invalid(f"an item of the dataset cannot be sent to the grid: {error}") from error
    if splittable and len(part) > 1 and len(data) > 2 * PARTITION_BYTES:
        yield from _pickled(part[: len(part) // 2], splittable)
        yield from _pickled(part[len(part) // 2 :], splittable)
    else:
        yield data, len(part)


@dataclass
class _Lines:
    """Whole lines of one or more files, which a worker splits."""

    pieces: list[str]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(piece.removesuffix("\n").split("\n") for piece in self.pieces)


def find_files(patterns: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    found: list[Path] = []
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        names = [pattern] if Path(pattern).exists() else sorted(glob.glob(os.fspath(pattern), recursive=True))  # noqa: PTH207
        if not (files := [Path(name) for name in names if Path(name).is_file()]):
            folder = os.fspath(pattern) if Path(pattern).is_dir() else "texts"
            raise Invalid(
                f"no file matches {os.fspath(pattern)!r}; for all in a folder, write '{folder}/**/*'"
            )
        found += files
    return list(dict.fromkeys(found))


def of_lines(paths: Sequence[Path], encoding: str) -> Iterator[Partition]:
    """The files are read here, so workers need not see them."""
    total = sum(path.stat().st_size for path in paths) or 1
    # Fewer than for items, since lines cost about the same, and each partition has its own keys to reduce.
    size = min(max(2 * total // _PARTITIONS, _LEAST_TEXT_BYTES), PARTITION_BYTES)
    lines, held = _Lines([]), 0
    for path in paths:
        try:
            with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
                while text := file.read(size - held) + file.readline(limits.PARTITION_SIZE.most):
                    lines.pieces.append(text)
                    if (held := held + len(text)) >= size:
                        yield dumps(lines), held / total
                        lines, held = _Lines([]), 0
        except (UnicodeError, LookupError) as error:
            raise Invalid(
                f"{path} cannot be read as {encoding} ({error}); give the dataset its `encoding`"
            ) from None
    if held:
        yield dumps(lines), held / total
