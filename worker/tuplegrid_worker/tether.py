"""Child processes that cannot outlive their parent, however it dies."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# The read ends when the parent's end of the pipe closes, which even SIGKILL cannot prevent.
_GUARD = ["/bin/sh", "-c", "trap '' INT TERM HUP; read _; kill -s KILL 0"]


class Tethered:
    """The child joins the process group of a tiny shell, which ends that group, grandchildren and all."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._guard.pid, **options
            )
        except BaseException:
            self._guard.communicate()
            raise
        self._lock = threading.Lock()

    def kill(self) -> None:
        with self._lock, suppress(ProcessLookupError, PermissionError):
            if self._guard.returncode is None:  # until it is reaped, its id cannot be reused
                os.killpg(self._guard.pid, signal.SIGKILL)

    def wait(self) -> int:
        status = self.process.wait()
        self.kill()
        with self._lock:
            if self._guard.returncode is None:
                self._guard.communicate()
        return status

    def ended(self) -> asyncio.Future[int]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[int] = loop.create_future()

        def resolve(status: int) -> None:
            if not future.done():
                future.set_result(status)

        def watch() -> None:
            status = self.wait()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(resolve, status)

        threading.Thread(target=watch, daemon=True).start()
        return future


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
