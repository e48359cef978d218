"""The supervisor's side of its runners: starting them, following their tasks, and replacing those that die."""

from __future__ import annotations

import asyncio
import itertools
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from tuplegrid_space.cells import Column
from tuplegrid_space.errors import Invalid
from tuplegrid_space.pack import Pack
from tuplegrid_worker.protocol import HELLO, Detail, Fate, Line, Setup, States, Task, decode_lines, frame
from tuplegrid_worker.tether import Tethered, describe_exit


class Process(Protocol):
    def kill(self) -> None: ...
    def ended(self) -> asyncio.Future[int]: ...


Launch = Callable[[int, int, int], Process]
"""Starts a runner on its ends of the three pipes, and takes charge of closing them."""


def launch_process(*pipes: int) -> Process:
    command = [sys.executable, "-P", "-u", "-m", "tuplegrid_worker.runner", *map(str, pipes)]
    try:
        return Tethered(
            command, pass_fds=pipes, stdout=2
        )  # stdout is for data, and what a handler prints is not
    finally:
        for pipe in pipes:
            os.close(pipe)


class Progress:
    """A task, as far as its journal has been read."""

    def __init__(self, runner: Runner, task: Task, entries: int) -> None:
        self.runner = runner
        self.until = task.until
        self.step = task.step
        self.lines: list[Line] = []
        self.ended = asyncio.Event()
        self._last_line = 1 + -(-entries // task.step)

    def add(self, line: Line) -> bool:
        """Returns whether the task has ended."""
        self.lines.append(line)
        if len(self.lines) == self._last_line or (line.detail and line.detail.fate in _FINAL):
            self.ended.set()
            return True
        return False


_FINAL = (Fate.NOT_STARTED, Fate.CRASHED, Fate.SUSPECT)


class Runner:
    def __init__(self, setup: Setup, launch: Launch, changed: Callable[[], object]) -> None:
        self.hold = setup.hold
        self.tasks: dict[int, Progress] = {}
        self.hello: Detail | None = None
        self.alive = True
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._unsent, self._partial = bytearray(), bytearray()
        self._killed_for: Detail | None = None
        (tasks, self._tasks), (self._journal, journal), (self._bell, bell) = os.pipe(), os.pipe(), os.pipe()
        for pipe in (self._tasks, self._journal, self._bell):
            os.set_blocking(pipe, False)
        self._process = launch(tasks, journal, bell)
        self.ended = self._process.ended()
        self.ended.add_done_callback(self._on_exit)
        self._loop.add_reader(self._bell, self._on_bell)
        self._send(frame(setup))

    @property
    def slots(self) -> int:
        return self.hello.slots if self.hello and self.alive and not self._killed_for else 0

    def start(self, task: Task, entries: int) -> Progress:
        self.tasks[task.id] = progress = Progress(self, task, entries)
        self._send(frame(task))
        return progress

    def _send(self, data: bytes) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)  # the tasks of this turn of the loop share one write
        self._unsent += data

    def _flush(self) -> None:
        if not self.alive:
            return
        with suppress(BlockingIOError):
            try:
                del self._unsent[: os.write(self._tasks, self._unsent)]
            except BrokenPipeError:
                self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._tasks, self._flush)
        else:
            self._loop.remove_writer(self._tasks)

    def _on_bell(self) -> None:
        if not os.read(self._bell, 4096):
            self._loop.remove_reader(self._bell)
        self.read_journal()

    def read_journal(self) -> None:
        with suppress(BlockingIOError):
            while self.alive and (data := os.read(self._journal, 65536)):
                self._partial += data
                if complete := data.rfind(b"\n") + 1:
                    lines, self._partial = self._partial, bytearray(data[complete:])
                    del lines[len(lines) - len(self._partial) :]
                    self._follow(decode_lines(lines))

    def _follow(self, lines: list[Line]) -> None:
        for line in lines:
            if line.task == HELLO:
                self.hello = line.detail
                self._changed()
            elif self.tasks[line.task].add(line):
                del self.tasks[line.task]
                self._changed()

    def kill(self, fate: Fate, reason: str = "") -> None:
        self._killed_for = self._killed_for or Detail(fate, reason)
        self._process.kill()

    def _on_exit(self, status: asyncio.Future[int]) -> None:
        self.read_journal()
        self.alive = False
        self._loop.remove_reader(self._bell)
        self._loop.remove_writer(self._tasks)
        for pipe in (self._tasks, self._journal, self._bell):
            os.close(pipe)
        how = describe_exit(0 if status.cancelled() else status.result())
        cause = self._killed_for or Detail(Fate.CRASHED, f"the handler's process {how}")
        self.hello = self.hello or Detail(Fate.FAILED, f"{cause.error} while importing the handler")
        if (
            sum(bool(progress.lines) for progress in self.tasks.values()) > 1
            and cause.fate != Fate.NOT_STARTED
        ):
            cause = Detail(Fate.SUSPECT, cause.error)
        for task, progress in self.tasks.items():
            begun = bool(progress.lines)
            if not begun:
                progress.add(Line(task, time.monotonic(), [], None))
            progress.add(Line(task, time.monotonic(), [], cause if begun else Detail(Fate.NOT_STARTED)))
            progress.ended.set()
        self.tasks = {}
        self._changed()


class Crew:
    def __init__(self, setup: Callable[[], Setup], slots: int, launch: Launch, changed: Callable[[], object]):
        self.runners: list[Runner] = []
        self.state_by: Column | None = None
        """As the handler's class reads it, which only a runner can tell."""
        self._new_runner: Callable[[], Runner] = lambda: Runner(setup(), launch, changed)
        self._wanted_slots = slots
        self._runners_needed = 1
        self._task_ids = itertools.count()

    def replenish(self) -> None:
        """Start the runners that are missing. Raises Invalid if the handler cannot be loaded."""
        for runner in self.runners:
            if runner.hello and runner.hello.fate == Fate.FAILED:
                raise Invalid(runner.hello.error)
            if runner.hello:
                self._runners_needed = self._wanted_slots // runner.hello.slots
                self.state_by = runner.hello.state_by
        self.runners = [runner for runner in self.runners if runner.alive]
        self.runners += [self._new_runner() for _ in range(self._runners_needed - len(self.runners))]

    @property
    def slots(self) -> int:
        return sum(runner.slots for runner in self.runners)

    @property
    def tasks(self) -> int:
        return sum(len(runner.tasks) for runner in self.runners)

    def start(
        self, packs: list[tuple[str, Pack]], job: str, step: int, seconds: float, states: States
    ) -> Progress | None:
        """None if no runner is ready."""
        runner = min(
            (each for each in self.runners if each.slots), key=lambda each: len(each.tasks), default=None
        )
        task = Task(next(self._task_ids), time.monotonic() + seconds, step, job, packs, states)
        return runner.start(task, sum(len(pack.numbers) for _, pack in packs)) if runner else None

    async def dismiss(self) -> None:
        """Whatever is still running goes back to its queue, blameless."""
        for runner in self.runners:
            runner.kill(Fate.NOT_STARTED)
        await asyncio.gather(*(asyncio.shield(runner.ended) for runner in self.runners))
