"""A handler in any language: a program that answers each JSON line on its stdin with one on its stdout."""

from __future__ import annotations

import io
import os
import queue
import shutil
import subprocess
from typing import Any

import msgspec

from tuplegrid_space.entry import Fields
from tuplegrid_space.errors import Invalid
from tuplegrid_worker.context import Context, Reject, Retry


class Answer(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    """The request's. Without it, one line too many would give every later entry the answer to the one before."""
    outputs: list[Fields] = []
    error: str | None = None
    reject: str | None = None
    retry: float | None = None


class CommandFailed(Exception):
    pass


class Command:
    """Keeps one process for each slot."""

    def __init__(self, arguments: list[str]) -> None:
        if not shutil.which(arguments[0]):
            raise Invalid(f"cannot run the command: {arguments[0]!r} is not on PATH, or is not executable")
        self._arguments = arguments
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def __call__(self, entry: Any, context: Context) -> list[Fields]:
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process = subprocess.Popen(self._arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        request = {
            "entry": entry,
            "id": context.entry_id,
            "attempt": context.attempt,
            "params": context.params,
        }
        answer = _exchange(process, request)
        self._idle.put(process)
        if answer.reject is not None:
            raise Reject(answer.reject)
        if answer.retry is not None:
            raise Retry(answer.retry)
        if answer.error is not None:
            raise CommandFailed(answer.error)
        return answer.outputs


def _exchange(process: subprocess.Popen[bytes], request: Fields) -> Answer:
    assert process.stdin and isinstance(process.stdout, io.BufferedReader)
    line = b""
    try:
        process.stdin.write(msgspec.json.encode(request) + b"\n")
        process.stdin.flush()
        line = process.stdout.readline()
        answer = msgspec.json.decode(line, type=Answer)
        if answer.id != request["id"] or _has_more(process.stdout):
            raise ValueError("it must print exactly one line for each request, with that request's id")
        return answer
    except (BrokenPipeError, ValueError) as error:
        process.kill()
        status = process.wait()
        if line:
            raise CommandFailed(f"the command answered {line[:200]!r}: {error}") from None
        raise CommandFailed(f"the command ended without an answer, with status {status}") from None


def _has_more(output: io.BufferedReader) -> bool:
    os.set_blocking(output.fileno(), False)
    more = output.peek()
    os.set_blocking(output.fileno(), True)
    return bool(more)
