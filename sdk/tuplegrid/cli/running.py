"""What `run` and `submit` do once their arguments are in order."""

from __future__ import annotations

import asyncio
import math
import os
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

from tuplegrid.cli import display
from tuplegrid.cli.terminal import say, show
from tuplegrid.files.pipeline import PipelineFile
from tuplegrid.files.sink import Sink
from tuplegrid.files.source import Source
from tuplegrid.server.embedded import EmbeddedServer
from tuplegrid.server.state import StateFolder
from tuplegrid.transfer import Transfer, last_run
from tuplegrid_operator.local import LocalGrid
from tuplegrid_space.errors import Invalid
from tuplegrid_space.service.keeper import Keeper
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.store import Store
from tuplegrid_space.tasks import first_of
from tuplegrid_worker.plan import assignments

_TOKEN_VARIABLE = "TUPLEGRID_TOKEN"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Files:
    source: Source
    sink: Sink
    total: int | None


class Interrupts:
    def __enter__(self) -> Self:
        self.last = 0
        self._received: asyncio.Queue[int] = asyncio.Queue()
        self._handled = [
            each
            for each in _STOP_SIGNALS
            if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN
        ]
        for each in self._handled:
            asyncio.get_running_loop().add_signal_handler(each, self._received.put_nowait, each)
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._handled:
            asyncio.get_running_loop().remove_signal_handler(each)

    async def next(self) -> None:
        self.last = await self._received.get()


@asynccontextmanager
async def service(keeper: Keeper, listen: str, state: StateFolder | None) -> AsyncIterator[None]:
    from tuplegrid_space.service.app import serving  # slow to import, and most commands serve nothing

    token, kept_in = os.environ.get(_TOKEN_VARIABLE), _TOKEN_VARIABLE
    if not token and state:
        token, kept_in = state.secret("token"), str(state.path / "token")
    if not token:
        raise Invalid(f"the HTTP API needs a token; set {_TOKEN_VARIABLE} to a long random one")
    async with serving(keeper, listen, token) as address:
        # A terminal gets a link that works; a log must not get the token.
        say(
            f"dashboard: {address}/#{quote(token)}"
            if sys.stderr.isatty()
            else f"dashboard: {address}/ (token in {kept_in})"
        )
        say(f"metrics: {address}/metrics")
        yield


async def run(
    loaded: PipelineFile,
    state: StateFolder,
    server: str | None,
    listen: str,
    files: Files | None,
    fresh: bool,
) -> int:
    pipeline, started = loaded.pipeline, time.monotonic()
    async with AsyncExitStack() as stack:
        interrupts = stack.enter_context(Interrupts())
        checking = asyncio.create_task(first_of(loaded.check_handlers(), interrupts.next()))
        stack.callback(checking.cancel)
        url = server or (await asyncio.to_thread(stack.enter_context, EmbeddedServer(state))).url
        await checking
        if interrupts.last:
            return 128 + interrupts.last
        space = await stack.enter_async_context(AsyncSpace(Store(pipeline.space, url, patience=math.inf)))
        if server:
            say(f"on {space.store.bucket.link.address}, in the space {space.name}")
        else:
            await _free_what_the_last_run_held(space.store)
        # Before --fresh discards anything, since the address may be refused.
        await stack.enter_async_context(service(Keeper(url, only=pipeline.space), listen, state))
        source, sink = (files.source, files.sink) if files else (None, None)
        transfer = Transfer(space, pipeline.name, source, sink)
        stages = [stage.name for stage in pipeline.spec.stages]
        if (files or fresh) and await transfer.resume(
            await _run_name(space.store, state, server), stages, fresh=fresh
        ):
            say(
                f"resuming: {transfer.fed.count:,} entries were fed, and {transfer.collected.count:,} results written"
            )
        await _settle_state(space, loaded, fresh)
        grid = LocalGrid(space.store, url, pipeline, loaded.folders, say)
        await grid.scaler.register()
        if not pipeline.spec.paused:
            grid.warm_up()
        stack.push_async_callback(_stop, grid, interrupts)
        if not files:
            say(
                f"serving {pipeline.name} until Ctrl-C"
                + ("" if server else f"; to reach it: export TUPLEGRID_URL=$(cat {state.path}/url)")
            )
            await first_of(grid.run(), display.follow([space.store]), interrupts.next())
            return 0
        await first_of(
            grid.run(), _refuse_to_hang(grid), _follow(space, transfer, files.total), interrupts.next()
        )
        if interrupts.last:
            say("interrupted; give the same command again to resume")
            return 128 + interrupts.last
        return await _conclude(space, transfer, started)


async def _run_name(store: Store, state: StateFolder, server: str | None) -> str:
    """Runs can share a named server. An embedded one has a single run, which a restore may have brought."""
    return (not server and await last_run(store)) or state.secret("run")


async def _settle_state(space: AsyncSpace, loaded: PipelineFile, fresh: bool) -> None:
    for assignment in (each for each in assignments(loaded.pipeline) if each.stage.state_by):
        if fresh:
            await space.dictionary(assignment.id).clear()
        elif keys := await space.dictionary(assignment.id).count():
            say(
                f"{assignment.stage.name} goes on from its state for {keys:,} key(s); --fresh would clear that"
            )


async def _free_what_the_last_run_held(store: Store) -> None:
    """Its workers died with it, so there is no need to wait for their leases to end."""
    for client, receipt in (await store.census()).receipts.items():
        if receipt.report:
            await store.committer.fold(client)


async def _stop(grid: LocalGrid, interrupts: Interrupts) -> None:
    async def hurry() -> None:
        await asyncio.sleep(1)
        say("waiting for running handlers to finish; Ctrl-C stops them now")
        await asyncio.Future()

    grid.stop()
    await first_of(grid.stopped(), interrupts.next(), hurry())
    grid.stop()
    await grid.stopped()


async def _refuse_to_hang(grid: LocalGrid) -> None:
    """When all that is left is stranded, no waiting will finish the run."""
    while True:
        await asyncio.sleep(2)
        status = grid.scaler.status
        if status and status.stranded and not any(stage.depth for stage in grid.scaler.stages.values()):
            raise Invalid(
                f"{display.describe_stranded(*next(iter(status.stranded.items())))}, or start over with --fresh"
            )


async def _follow(space: AsyncSpace, transfer: Transfer, total: int | None) -> None:
    def progress() -> str:
        return f"fed {transfer.fed.count:,}{f' of {total:,}' if total else ''}, {transfer.collected.count:,} results"

    await first_of(transfer.run(), display.follow([space.store], progress))
    if transfer.source:
        say(*transfer.source.notes)


async def _conclude(space: AsyncSpace, transfer: Transfer, started: float) -> int:
    dead = await space.dead.count(job=transfer.fed.job)
    say(f"{transfer.fed.count:,} in, {transfer.collected.count:,} out, in {time.monotonic() - started:.1f} s")
    if dead:
        say(
            f"{dead:,} dead letter(s): `tuplegrid dead list` shows why, and `tuplegrid dead retry` puts them back"
        )
    return 1 if dead else 0


async def submit(space: AsyncSpace, transfer: Transfer, total: int | None, detach: bool) -> int:
    started, job = time.monotonic(), transfer.fed.job
    with Interrupts() as interrupts:
        try:
            await first_of(_follow(space, transfer, total), interrupts.next())
        finally:
            if transfer.fed.count and not transfer.finished:
                say(
                    f"the {transfer.fed.count:,} entries that were fed go on;"
                    f" `submit --job {job}` collects their results, and with --cancel removes them"
                )
                if not transfer.fed.complete and space.store.catalog.gathers(transfer.pipeline):
                    say(
                        "its gather stages wait for more input; add --seal to let them fire with what was fed"
                    )
    if interrupts.last:
        return 128 + interrupts.last
    if detach:
        show(job)
        return 0
    return await _conclude(space, transfer, started)
