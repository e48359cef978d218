"""Tells whoever waits for a long action how far it has got, on stderr."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 2.0
_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 10.0


class Progress:
    def __init__(self, action: str, shown: bool) -> None:
        self._action = action
        self._shown = shown
        self._started = time.monotonic()
        self._next = self._started + _QUIET_SECONDS
        self._on_screen = False
        self._partitions, self._share = 0, 0.0

    def advance(self, share: float) -> None:
        self._partitions, self._share = self._partitions + 1, self._share + share

    def show(self, unfinished: int) -> None:
        if not self._shown or (now := time.monotonic()) < self._next:
            return
        self._on_screen = sys.stderr.isatty()
        self._next = now + (_TERMINAL_SECONDS if self._on_screen else _LOG_SECONDS)
        share = f"{self._share:.0%}, " if self._share else ""
        line = f"{self._action}: {share}{self._partitions:,} partitions done, {unfinished:,} on the grid"
        line += f", {now - self._started:.0f} s"
        print(f"\r{line}\x1b[K" if self._on_screen else f"{line}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._on_screen:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
