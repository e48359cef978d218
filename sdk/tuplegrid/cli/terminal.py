"""All that the commands print. Users' text is never markup, and never a control sequence."""

from __future__ import annotations

import logging
import sys

import msgspec
from rich.console import Console

from tuplegrid.files.sink import writing_results
from tuplegrid_space.text import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(*lines: str) -> None:
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def show(text: str) -> None:
    _print(printable(text))


def show_json(value: object) -> None:
    text = msgspec.json.encode(value).decode()
    _print(printable(text) if sys.stdout.isatty() else text)


def _print(line: str) -> None:
    with writing_results():
        print(line, flush=True)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))
