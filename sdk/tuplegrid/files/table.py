"""CSV and TSV as people save them: any common separator, blank rows, and titles above the header."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from tuplegrid_space import limits
from tuplegrid_space.entry import Fields
from tuplegrid_space.errors import Invalid

_SEPARATORS = "\t,;|"
_SAMPLE_LINES = 100
_is_a_value = re.compile(r"[-+]?[\d.,:/ -]+|\w+://.*").fullmatch

Row = tuple[int, list[str]]


class BadRow(Invalid):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def read(lines: Iterator[str], notes: list[str]) -> Iterator[tuple[int, Fields]]:
    """Each entry with its line's number. `notes` is told what was skipped."""
    csv.field_size_limit(limits.ENTRY_SIZE.most)
    sample = list(islice(lines, _SAMPLE_LINES))
    if any("\0" in line for line in sample):
        raise UnicodeError
    separators = _SEPARATORS
    if declared := sample and re.fullmatch(r"sep=(.)[\r\n]+", sample[0]):  # as Excel reads it
        separators, sample[0] = declared[1], "\n"
    separator, width, rows = _best_reading(sample, separators)
    if not rows:
        if any(line.strip() for line in chain(sample, lines) if line.strip(_SEPARATORS + " \r\n")):
            raise BadRow(
                1, f"there is no readable header in the first {_SAMPLE_LINES} lines; check the quotes"
            )
        return
    header_line, header = _header(rows, width)
    if header_line > rows[0][0]:
        notes[:] = [f"took line {header_line} for the header, and what is above it for a title"]
    names = _names(header_line, header)
    for line, cells in _rows(chain(sample, lines), separator, _is_spaced(header)):
        if line > header_line:
            yield line, _entry(line, names, cells, separator)


def _rows(lines: Iterator[str] | list[str], separator: str, spaced: bool = False) -> Iterator[Row]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True), 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadRow(
            line, f'a quote is out of place ({error}); close it, and write a quote inside a cell as ""'
        ) from None


def _best_reading(sample: list[str], separators: str) -> tuple[str, int, list[Row]]:
    """The separator that splits the most rows to one width, header included."""
    readings = []
    for separator in separators:
        rows: list[Row] = []
        with suppress(BadRow):  # the sample may end inside a cell; real damage is reported later
            for row in _rows(sample, separator):
                rows.append(row)
        widths = Counter(len(cells) for _, cells in rows).most_common(1) or [(1, 0)]
        width, count = widths[0]
        first_fits = bool(rows) and len(rows[0][1]) > 1
        if first_fits and width == 1 and _filled(rows[0][1]) > 1 and count < 3:
            width, count = len(rows[0][1]), 1
        readings.append(((width > 1, count, first_fits), separator, width, rows))
    readings.sort(key=lambda reading: reading[0], reverse=True)
    (score, separator, width, rows), *others = readings
    if width > 1 and others and others[0][0] == score and separator != "\t":
        raise BadRow(
            rows[0][0],
            f"both {separator!r} and {others[0][1]!r} could be the separator; add a first line such as sep={separator}",
        )
    return separator, width, rows


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(rows: list[Row], width: int) -> Row:
    """A title has one cell, or else is narrower than the table and set off from it by a blank row."""
    columns = max(_filled(cells) for _, cells in rows)
    for position, (line, cells) in enumerate(rows[:-1]):
        below = rows[position + 1 : position + 3]
        set_off = below[0][0] > line + 1
        if width == 1 or columns == 1:
            if cells[0].startswith(("# ", "```")):
                raise BadRow(line, "this could be a comment or the header; start the file with the header")
            if set_off and " " in cells[0].strip() and len(below) == 2 and below[1][0] == below[0][0] + 1:
                raise BadRow(
                    line, "this could be a title or the header; remove it, or the blank row below it"
                )
            return line, cells
        like_a_name = cells[0].islower() and cells[0].isidentifier()
        if len(cells) == 1 and not set_off and (like_a_name or _is_spaced(below[0][1])):
            raise BadRow(
                line,
                f"the header has one column and the rows have {width};"
                " put quotes around the cells or, if this is a title, a blank row below it",
            )
        if len(cells) == width == 2 and not (set_off or cells[0].strip()):  # as pandas writes an index
            return line, cells
        if _filled(cells) > 1 and not (
            set_off and _filled(cells) < _filled(below[0][1]) and len(cells) <= width
        ):
            return line, cells
    return rows[-1]


def _names(line: int, header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header]
    named = list(filter(None, names))
    if _is_a_value(named[0]) or any("://" in name for name in named):
        raise BadRow(line, "this looks like data; a table needs a header row that names its columns")
    for name, count in Counter(named).items():
        if count > 1:
            raise BadRow(line, f"two columns are named {name!r}; rename one")
    return names


def _entry(line: int, names: list[str], cells: list[str], separator: str) -> Fields:
    if len(cells) == len(names) and all(names):
        return dict(zip(names, cells, strict=True))
    if any(names[len(cells) :]) or _filled(cells[len(names) :]):
        raise BadRow(
            line,
            f"this row has {len(cells)} cells and the header has {len(names)};"
            f" a cell with {separator!r} in it needs quotes",
        )
    for column, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if cell.strip() and not name:
            raise BadRow(line, f"column {column} has a value and no name; name it in the header")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
