"""The process that calls a handler. It knows its supervisor's pipes, and nothing of the space."""

from __future__ import annotations

import inspect
import os
import select
import signal
import sys
import threading
import weakref
from collections.abc import AsyncIterable, Callable
from time import monotonic
from typing import Any, BinaryIO

import msgspec

from tuplegrid_space.errors import Invalid
from tuplegrid_space.processors import outputs_of
from tuplegrid_worker.calls import Call, Caller, Item
from tuplegrid_worker.failures import failure
from tuplegrid_worker.handler import load
from tuplegrid_worker.pipeline import to_seconds
from tuplegrid_worker.protocol import HELLO, LENGTH_BYTES, Detail, Fate, Setup, Task, decode_task, encode

Outcome = tuple[list[msgspec.Raw], Detail | None]


class Journal:
    def __init__(self, journal: int, bell: int) -> None:
        self._journal, self._bell = journal, bell
        self._lock = threading.Lock()
        os.set_blocking(journal, False)
        for pipe in (journal, bell):  # under `run_pipeline`, once the last thread that may write has ended
            weakref.finalize(self, os.close, pipe)

    def write(self, task: int, outputs: list[msgspec.Raw], detail: Detail | None) -> None:
        rest: bytes | memoryview = encode((task, monotonic(), outputs, detail)) + b"\n"
        with self._lock:
            while True:
                try:
                    written = os.write(self._journal, rest)
                except BlockingIOError:
                    written = 0
                if written == len(rest):
                    return
                rest = memoryview(rest)[written:]
                self.ring()
                writable = select.poll()
                writable.register(self._journal, select.POLLOUT)
                writable.poll()

    def ring(self) -> None:
        os.write(self._bell, b".")

    def may_start(self, task: Task) -> bool:
        """Asked after the line before is written, so a supervisor that reads after `until` misses no call."""
        if monotonic() <= task.until:
            return True
        self.write(task.id, [], Detail(Fate.NOT_STARTED))
        return False


def _read_frame(tasks: BinaryIO) -> bytes:
    return tasks.read(int.from_bytes(tasks.read(LENGTH_BYTES)))


class Runner:
    def __init__(self, tasks: int, journal: int, bell: int, url: str | None = None) -> None:
        self.on_failure: Callable[[BaseException], object] = lambda _: None
        self._tasks = os.fdopen(tasks, "rb")
        self._journal = Journal(journal, bell)
        self._reading = threading.Lock()
        self._url = url

    def serve(self) -> None:
        """Until the supervisor closes the pipe."""
        setup = msgspec.json.decode(_read_frame(self._tasks), type=Setup)
        stage = setup.assignment.stage
        if sys.path[0] != setup.folder:
            sys.path.insert(0, setup.folder)
        try:
            handler = load(setup.assignment)
        except Invalid as error:
            return self._greet(Detail(Fate.FAILED, str(error)))
        self._caller = Caller(setup, handler, self._url)
        self._timeout = to_seconds(stage.timeout) if stage.timeout else None
        # A thread cannot be stopped, so a sync handler with a timeout gets a process for each slot.
        slots = 1 if stage.timeout and not handler.is_async else stage.concurrency
        hello = Detail(slots=slots, is_async=handler.is_async, state_by=self._caller.state_by)
        if handler.is_async:
            import uvloop

            return uvloop.run(self._serve_async(slots, hello))
        for _ in range(slots - 1):
            threading.Thread(target=self._serve_slot, daemon=True).start()
        self._greet(hello)
        return self._serve_slot()

    def _greet(self, detail: Detail) -> None:
        self._journal.write(HELLO, [], detail)
        self._journal.ring()

    def _serve_slot(self) -> None:
        journal = self._journal
        while True:
            with self._reading:
                data = _read_frame(self._tasks)
            if not data:
                return
            task = decode_task(data)
            journal.write(task.id, [], None)
            for items in self._caller.steps(task):
                if not journal.may_start(task):
                    break
                journal.write(task.id, *self._call(task, items))
            journal.ring()

    def _call(self, task: Task, items: tuple[Item, ...]) -> Outcome:
        call = Call(self._caller, items)
        try:
            for output in outputs_of(call.start(task)):
                call.add(output)
            return call.outputs, call.success(call.transaction and call.transaction.prepare())
        except BaseException as error:
            if call.transaction:
                call.transaction.abort()
            return self._failed(call, error)

    async def _call_async(self, task: Task, items: tuple[Item, ...]) -> Outcome:
        call = Call(self._caller, items)
        try:
            collecting = _collect(call.start(task), call)
            await (_within(self._timeout, collecting) if self._timeout else collecting)
            return call.outputs, call.success(call.transaction and await call.transaction.prepare())
        except BaseException as error:
            if call.transaction:
                await call.transaction.abort()
            return self._failed(call, error)

    def _failed(self, call: Call, error: BaseException) -> Outcome:
        self.on_failure(error)
        return [], failure(error, call.argument)

    async def _serve_async(self, slots: int, hello: Detail) -> None:
        import asyncio

        reader, reading = asyncio.StreamReader(limit=2**20), asyncio.Lock()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self._tasks
        )
        journal = self._journal

        async def serve_slot() -> None:
            while True:
                try:
                    async with reading:
                        length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
                        task = decode_task(await reader.readexactly(length))
                except asyncio.IncompleteReadError:
                    return
                journal.write(task.id, [], None)
                for items in self._caller.steps(task):
                    if not journal.may_start(task):
                        break
                    journal.write(task.id, *await self._call_async(task, items))
                journal.ring()

        self._greet(hello)
        await asyncio.gather(*(serve_slot() for _ in range(slots)))


async def _collect(result: Any, call: Call) -> None:
    if inspect.iscoroutine(result) or not isinstance(result, AsyncIterable):
        for output in outputs_of(await result):
            call.add(output)
    else:
        async for output in result:
            call.add(output)


async def _within(seconds: float, call: Any) -> None:
    import asyncio

    try:
        async with asyncio.timeout(seconds) as timer:
            await call
    except TimeoutError as error:
        if timer.expired():
            raise TimeoutError(
                f"the handler was stopped at its timeout of {seconds:g} s"
            ) from error.__cause__
        raise


def main() -> None:
    pipes = [int(argument) for argument in sys.argv[1:]]
    for pipe in pipes:
        os.set_inheritable(pipe, False)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)  # when to stop is the supervisor's decision
    # multiprocessing ends a handler's children with SIGTERM.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    Runner(pipes[0], pipes[1], pipes[2]).serve()


if __name__ == "__main__":
    main()
