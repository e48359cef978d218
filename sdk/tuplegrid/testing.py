"""For users' tests: a throwaway server or grid, and a pipeline run inside the test's own process."""

from __future__ import annotations

import asyncio
import atexit
import os
import pkgutil
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from tuplegrid.files.pipeline import PipelineFile, load
from tuplegrid.server.embedded import EmbeddedServer
from tuplegrid.server.state import StateFolder
from tuplegrid_operator.local import LocalGrid, environment_of
from tuplegrid_space import compute
from tuplegrid_space.entry import AnyEntry
from tuplegrid_space.errors import Invalid
from tuplegrid_space.service.keeper import Keeper
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.store import Store
from tuplegrid_space.sync import Space
from tuplegrid_space.tasks import first_of
from tuplegrid_worker.context import Retry
from tuplegrid_worker.pipeline import GROUP, VERSION
from tuplegrid_worker.plan import assignments, route
from tuplegrid_worker.runner import Runner
from tuplegrid_worker.validation import to_pipeline
from tuplegrid_worker.worker import Worker

T = TypeVar("T")


def _kept(stack: ExitStack, value: T) -> Iterator[T]:
    """A notebook may never leave the block, and after the exit hooks no thread runs that could help to."""
    atexit.register(stack.close)
    try:
        yield value
    finally:
        atexit.unregister(stack.close)


@contextmanager
def local_server() -> Iterator[str]:
    """Yields the URL of a real nats-server, which is gone afterwards with all that it stored."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tuplegrid-"))
        server = stack.enter_context(EmbeddedServer(stack.enter_context(StateFolder(Path(folder)))))
        yield from _kept(stack, server.url)


@contextmanager
def local_grid(workers: int = 2) -> Iterator[Space]:
    """Yields a throwaway space, with worker processes that run what executors and datasets submit."""
    stage = {
        "name": "execute",
        "execute": {},
        "scale": {"min": workers, "max": workers},
        "retry": {"attempts": 2},
    }
    document = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "Pipeline", "metadata": {"name": "grid"}}
    pipeline = to_pipeline(document | {"spec": {"stages": [stage]}})

    async def start(space: AsyncSpace) -> Callable[[AsyncSpace], Coroutine[Any, Any, None]]:
        grid = LocalGrid(space.store, url, pipeline, {"execute": Path.cwd()}, partial(print, file=sys.stderr))
        await grid.scaler.register()
        running = asyncio.gather(grid.run(), Keeper(url).run())

        async def stop(_: AsyncSpace) -> None:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            grid.kill()

        return stop

    with ExitStack() as stack:
        url = stack.enter_context(local_server())
        space = stack.enter_context(Space.connect("grid", url))
        stack.callback(space.run_async, space.run_async(start))
        yield from _kept(stack, space)


def run_pipeline(file: str | Path, entries: Iterable[AnyEntry], *, timeout: float | None = 60) -> list[Any]:
    """Run a Pipeline over the entries and return its results, in no set order.

    Handlers run in threads of this process, so mocks, breakpoints and coverage work. The first exception
    of a handler is raised here, as it is, without a retry.
    """
    loaded, inputs = load(Path(file)), list(entries)
    variables: dict[str, str] = {}
    for stage in loaded.pipeline.spec.stages:
        for name, value in environment_of(stage).items():
            if os.environ.get(name) != value and variables.setdefault(name, value) != value:
                raise Invalid(
                    f"two stages give {name} different values, and run in one process here; use params"
                )
    # A thread of its own, so that an async test can call this too.
    with (
        local_server() as url,
        mock.patch.dict(os.environ, variables),
        _importing_from(set(loaded.folders.values())),
        mock.patch.object(compute, "running_in", compute.running_in),
        ThreadPoolExecutor(1) as thread,
    ):
        return thread.submit(asyncio.run, _run(loaded, inputs, url, timeout)).result()


@contextmanager
def _importing_from(folders: set[Path]) -> Iterator[None]:
    """Another pipeline's `handlers.py`, imported by an earlier test, must not stand in for this one's."""
    own: dict[str, Path] = {}
    for folder in folders:
        for name in {module.name for module in pkgutil.iter_modules([str(folder)])} - {
            "__main__",
            "conftest",
        }:
            if own.setdefault(name, folder) != folder:
                raise Invalid(
                    f"{own[name]} and {folder} both have a module {name!r}, and run in one process here"
                )
    namesakes = {
        name: sys.modules.pop(name)
        for name, module in list(sys.modules.items())
        if (home := own.get(name.partition(".")[0]))
        and module.__file__
        and not _is_from(Path(module.__file__), home, name.partition(".")[0])
    }
    try:
        with mock.patch.object(sys, "path", [*map(str, folders), *sys.path]):
            yield
    finally:
        sys.modules.update(namesakes)


def _is_from(file: Path, folder: Path, package: str) -> bool:
    file, folder = file.resolve(), folder.resolve()
    return file.parent == folder or file.is_relative_to(folder / package)


class _RunnerThread:
    """Stands in for a runner process. It cannot be killed, only given up on."""

    def __init__(
        self, pipes: tuple[int, int, int], url: str, on_failure: Callable[[BaseException], object]
    ) -> None:
        self._ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        runner = Runner(*pipes, url=url)
        runner.on_failure = on_failure

        def serve() -> None:
            with suppress(BrokenPipeError):
                runner.serve()

        threading.Thread(target=serve, daemon=True).start()

    def kill(self) -> None:
        if not self._ended.done():
            self._ended.set_result(0)

    def ended(self) -> asyncio.Future[int]:
        return self._ended


async def _run(loaded: PipelineFile, inputs: list[AnyEntry], url: str, timeout: float | None) -> list[Any]:
    pipeline, loop = loaded.pipeline, asyncio.get_running_loop()
    for stage in pipeline.spec.stages:
        stage.retry.attempts = 1
    failures: asyncio.Queue[BaseException] = asyncio.Queue()
    results: list[Any] = []

    def on_failure(error: BaseException) -> None:
        if not isinstance(error, Retry) and not loop.is_closed():
            loop.call_soon_threadsafe(failures.put_nowait, error)

    async def fail() -> None:
        failures.put_nowait(await failures.get())

    async def collect() -> None:
        job = await space.submit(pipeline.name, inputs)
        results.extend([result async for result in job.results()])

    async with AsyncSpace.connect(pipeline.space, url) as space:
        await space.store.update_catalog(lambda catalog: catalog.with_route(pipeline.name, route(pipeline)))
        workers = [
            Worker(
                each,
                Store(each.space, url),
                "test",
                str(loaded.folders[each.stage.name]),
                lambda *pipes: _RunnerThread(pipes, url, on_failure),
            )
            for each in assignments(pipeline)
        ]
        try:
            async with asyncio.timeout(timeout):
                await first_of(fail(), collect(), *(worker.run() for worker in workers))
        except TimeoutError:
            left = {
                stage.name: stage.depth for stage in (await space.status()).pipelines[0].stages if stage.depth
            }
            failures.put_nowait(TimeoutError(f"after {timeout} s, these stages still had entries: {left}"))
        except Exception as error:
            failures.put_nowait(error)
    if not failures.empty():
        raise failures.get_nowait()
    return results
