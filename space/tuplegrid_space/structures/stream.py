"""A binary file in the space."""

from __future__ import annotations

import bisect
import io
import itertools
import math
import os
from typing import IO, TYPE_CHECKING, Any, Self, cast

from tuplegrid_space.errors import Conflict, Invalid
from tuplegrid_space.keys import new_id
from tuplegrid_space.structures.chunks import Chunks, Header

if TYPE_CHECKING:
    from tuplegrid_space.sync import Space

_CHUNK_BYTES = 4 * 2**20


class _Contents(Header):
    sizes: list[int]
    """Of each generation. All its chunks but the last are full."""


class DataStream:
    def __init__(self, space: Space, name: str) -> None:
        self.name = name
        self._space = space
        self._chunks = Chunks(space._inner.store, "DataStream", name, _Contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._space, self.name)

    def open(self, mode: str = "rb", encoding: str = "utf-8") -> IO[Any]:
        """What is written appears, whole, on close. An exception inside `with` discards it."""
        if mode.removesuffix("b") not in ("r", "w", "a"):
            raise Invalid(
                f"a DataStream's mode is 'rb', 'wb' or 'ab', or for text 'r', 'w' or 'a', not {mode!r}"
            )
        writer = _Writer if "b" in mode else _UnderText
        file: Any = io.BufferedReader(_Reader(self)) if "r" in mode else writer(self, append="a" in mode)
        return cast(IO[Any], file if "b" in mode else _Text(file, encoding))

    def delete(self) -> None:
        self._space._run(self._chunks.delete())


class _Text(io.TextIOWrapper):
    def __exit__(self, *outcome: Any) -> None:
        if not self.closed:
            self.flush()
            cast(IO[bytes], self.buffer).__exit__(*outcome)

    def __del__(self) -> None:
        """It leaves its buffer unclosed, for the reason given there."""


class _Reader(io.RawIOBase):
    def __init__(self, stream: DataStream) -> None:
        self._run, self._chunks = stream._space._run, stream._chunks
        _, contents = self._run(self._chunks.header())
        if not contents:
            raise FileNotFoundError(f"the space has no DataStream named {stream.name!r}")
        self._generations = contents.generations
        self._starts = list(itertools.accumulate(contents.sizes, initial=0))
        self._position = 0
        self._in_hand: tuple[tuple[str, int], bytearray] | None = None

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._starts[-1])[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_CHUNK_BYTES), b""))

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._starts[-1]:
            return 0
        part = bisect.bisect(self._starts, self._position) - 1
        number, start = divmod(self._position - self._starts[part], _CHUNK_BYTES)
        wanted = (self._generations[part], number)
        if not self._in_hand or self._in_hand[0] != wanted:
            if not (chunk := self._run(self._chunks.read(*wanted)).data):
                raise Conflict("the DataStream has been replaced or deleted meanwhile")
            self._in_hand = wanted, chunk
        data = memoryview(self._in_hand[1])[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Writer(io.BufferedIOBase):
    def __init__(self, stream: DataStream, append: bool) -> None:
        self._run, self._chunks = stream._space._run, stream._chunks
        self._generation, self._unsent, self._size = new_id(), bytearray(), 0
        self._entered = False
        self._seen, before = self._run(self._chunks.header())
        self._before = before if before and append else _Contents([], [])

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return sum(self._before.sizes) + self._size + len(self._unsent)

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError("write to a closed file")
        with memoryview(data) as view, view.cast("B") as flat:
            for start in range(0, len(flat), _CHUNK_BYTES):
                self._unsent += flat[start : start + _CHUNK_BYTES]
                if len(self._unsent) >= _CHUNK_BYTES:
                    self._send()
            return len(flat)

    def _send(self) -> None:
        chunk = self._unsent[:_CHUNK_BYTES]
        self._run(self._chunks.add(self._generation, self._size // _CHUNK_BYTES, memoryview(chunk)))
        self._size += len(chunk)
        del self._unsent[:_CHUNK_BYTES]

    def close(self) -> None:
        """Inside `with`, a wrapper may call this on its way out of an exception, so it is left to the exit."""
        if self.closed or self._entered:
            return
        super().close()
        while self._unsent:
            self._send()
        contents = _Contents([*self._before.generations, self._generation], [*self._before.sizes, self._size])
        self._run(self._chunks.publish(self._seen, contents, math.ceil(self._size / _CHUNK_BYTES)))

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._entered = False
        if error_type and not self.closed:
            super().close()
            self._run(self._chunks.discard(self._generation))
        self.close()

    def __del__(self) -> None:
        """Unlike a file's: what was never closed may be unfinished, and the collector's thread cannot wait."""


class _UnderText(_Writer):
    def seekable(self) -> bool:
        """Only then does a text wrapper ask for the position, to put a byte-order mark at the start alone."""
        return True
