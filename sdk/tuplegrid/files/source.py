"""Streams entries from a file of JSON Lines, a JSON array, or a table with a header."""

from __future__ import annotations

import codecs
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import ijson
import msgspec

from tuplegrid.files import table
from tuplegrid_space import limits
from tuplegrid_space.entry import Fields
from tuplegrid_space.errors import Invalid

_PIECE = 2**16
_decode_line = msgspec.json.Decoder(Fields).decode
_exact_numbers = msgspec.json.Encoder(decimal_format="number").encode


class Source:
    def __init__(self, name: str, encoding: str = "utf-8") -> None:
        """`-` is stdin. The form is told from the content, whatever the name ends in."""
        self.name = "stdin" if name == "-" else name
        self.line = 0
        self._notes: list[str] = []
        self._encoding = encoding
        try:
            codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            self._file = open(0 if name == "-" else name, encoding=codec, newline="", closefd=name != "-")  # noqa: SIM115
        except OSError as error:
            raise Invalid(f"cannot read {name}: {error.strerror}") from None
        except LookupError:
            raise Invalid(f"{encoding!r} is not an encoding; try utf-8, utf-16 or cp1252") from None
        self.status = os.fstat(self._file.fileno())
        self.is_file = name != "-" and stat.S_ISREG(self.status.st_mode)
        self._suffix = Path(name).suffix.lower()
        with self.locating_errors():
            self._start()

    def _start(self) -> None:
        self.line, self._head = 0, []
        for piece in iter(partial(self._file.readline, _PIECE), ""):
            self._head.append(piece)
            if piece.strip():
                break
        self._opening = "".join(self._head).lstrip()[:1]
        is_json = self._opening == "{" or (self._opening == "[" and self._suffix not in (".csv", ".tsv"))
        self.is_table = not is_json and self._suffix not in (".json", ".jsonl", ".ndjson")

    @property
    def notes(self) -> list[str]:
        """What was skipped."""
        return [f"{self.name}: {note}" for note in self._notes]

    def rewind(self) -> None:
        self._file.seek(0)
        self._start()

    def close(self) -> None:
        if self.is_file:  # a thread may still be waiting on a pipe
            self._file.close()

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Whatever is found wrong with the entry last read is reported with the file's name and line."""
        try:
            yield
        except UnicodeError:
            raise Invalid(
                f"{self.name} is not {self._encoding} text; save it as UTF-8, or name its encoding,"
                " as in --encoding cp1252 or --encoding utf-16"
            ) from None
        except Invalid as error:
            raise Invalid(f"{self.name}, line {getattr(error, 'line', self.line)}: {error}") from None

    def __iter__(self) -> Iterator[Fields]:
        if self.is_table:
            for line, entry in table.read(self._lines(), self._notes):
                self.line = line
                yield entry
        elif self._opening == "[":
            yield from self._array()
        else:
            yield from self._json_lines()

    def _pieces(self) -> Iterator[str]:
        return chain(self._head, iter(partial(self._file.readline, _PIECE), ""))

    def _lines(self) -> Iterator[str]:
        parts: list[str] = []
        for piece in self._pieces():
            if parts and parts[-1][-1] == "\r" and piece != "\n":
                yield "".join(parts)
                parts = []
            if len(piece) == _PIECE and piece[-1] != "\n":
                parts.append(piece)
                _check_unfinished(len(parts) * _PIECE, self.line + 1)
            elif parts:
                yield "".join([*parts, piece])
                parts = []
            else:
                yield piece
        if parts:
            yield "".join(parts)

    def _json_lines(self) -> Iterator[Fields]:
        for number, line in enumerate(self._lines(), 1):
            self.line = number
            if line := line.lstrip("\ufeff").strip():  # files joined with cat have a mark inside
                try:
                    yield _decode_line(line)
                except (msgspec.DecodeError, RecursionError) as error:
                    fix = _fix_for(line, 'each line must hold one whole JSON object, such as {"url": "..."}')
                    raise Invalid(f"{str(error).replace('`', '')}; {fix}") from None

    def _array(self) -> Iterator[Fields]:
        items = ijson.sendable_list()
        parser, unfinished = ijson.items_coro(items, "item"), 0
        self.line, piece = 1, ""
        try:
            for piece in self._pieces():
                parser.send(piece.encode())
                _check_unfinished(unfinished := 0 if items else unfinished + len(piece), self.line)
                for item in items:
                    if not isinstance(item, dict):
                        raise Invalid(
                            f'each item of the array must be a JSON object, such as {{"value": {item!r:.40}}}'
                        )
                    yield _decode_line(_exact_numbers(item))
                items.clear()
                self.line += piece[-1] in "\r\n"
            parser.close()
        except (ijson.JSONError, msgspec.DecodeError, RecursionError) as error:
            fix = _fix_for(piece, "check the commas, quotes and brackets there")
            raise Invalid(f"this is not one valid JSON array ({str(error).splitlines()[0]}); {fix}") from None


def _fix_for(line: str, otherwise: str) -> str:
    """Python's own json module writes these two, so they are common."""
    return (
        "JSON has no NaN or Infinity; write null"
        if re.search(r"[:,\[]\s*(NaN|-?Infinity)", line)
        else otherwise
    )


def _check_unfinished(characters: int, line: int) -> None:
    if characters > (limit := limits.ENTRY_SIZE).most:
        raise table.BadRow(line, f"this entry is larger than the limit of {limit.show(limit.most)}")
