"""Where results go, as JSON Lines."""

from __future__ import annotations

import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from tuplegrid_space.errors import Invalid
from tuplegrid_space.text import printable


class OutputClosed(Invalid):
    """Whatever was reading the output has stopped, as `head` does."""


@contextmanager
def writing_results() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failure = OutputClosed if isinstance(error, BrokenPipeError) else Invalid
        raise failure(f"cannot write the results: {error.strerror}; the rest are kept in the space") from None


class Sink:
    def __init__(self, name: str) -> None:
        """`-` is stdout. A file's content is not touched before `cut_to`."""
        try:
            self._file = open(1, "wb", closefd=False) if name == "-" else Path(name).open("ab")  # noqa: SIM115
        except OSError as error:
            raise Invalid(f"cannot write {name}: {error.strerror}") from None
        self.status = os.fstat(self._file.fileno())
        self.is_file = name != "-" and stat.S_ISREG(self.status.st_mode)
        self.name = str(Path(name).resolve()) if self.is_file else "-"
        self.size = self.status.st_size if self.is_file else 0

    def cut_to(self, size: int) -> None:
        if self.is_file:
            self.size = self._file.truncate(size)

    def end_line(self) -> None:
        """Before appending to what somebody else has written."""
        if self.size:
            with Path(self.name).open("rb") as file:
                file.seek(-1, os.SEEK_END)
                if file.read() != b"\n":
                    self.append([msgspec.Raw()])

    def crc_of(self, size: int) -> int:
        """Of the file's first bytes."""
        crc = 0
        with Path(self.name).open("rb") as file:
            while piece := file.read(min(size - file.tell(), 2**20)):
                crc = zlib.crc32(piece, crc)
        return crc

    def append(self, entries: Iterable[msgspec.Raw], crc: int = 0) -> int:
        """Returns once they are on the disk, with the CRC carried on over them."""
        data = b"\n".join([*entries, b""])
        with writing_results():
            self._file.write(printable(data.decode()).encode() if self._file.isatty() else data)
            self._file.flush()
            if self.is_file:
                os.fsync(self._file.fileno())
                self.size += len(data)
        return zlib.crc32(data, crc)

    def close(self) -> None:
        with suppress(OSError):  # `append` has reported it
            self._file.close()
