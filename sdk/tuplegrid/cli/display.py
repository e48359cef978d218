"""Queues, rates and replicas as a table: once, or live."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tuplegrid.cli.terminal import console, say
from tuplegrid_space.errors import Unavailable
from tuplegrid_space.status import SpaceStatus, StageStatus, observe
from tuplegrid_space.store import Store
from tuplegrid_space.text import printable

_BAR_WIDTH = 10
_PLAIN_SECONDS = 5.0


def render(spaces: Sequence[SpaceStatus], footer: str = "") -> RenderableType:
    parts: list[RenderableType] = []
    for space in spaces:
        for pipeline in space.pipelines:
            name = pipeline.name if pipeline.name == space.name else f"{pipeline.name} (space {space.name})"
            table = Table(name, box=None, pad_edge=False, header_style="bold")
            for heading in ("queue", "", "running", "done", "rate/s", "replicas", "failed", "dead"):
                table.add_column(heading, justify="right", no_wrap=True)
            for stage in pipeline.stages:
                table.add_row(stage.name, *_cells(stage))
            parts += [
                table,
                *(Text(printable(r), "yellow") for s in pipeline.stages for r in _remarks(s, space.at)),
            ]
        for submitter, usage in space.usage.items():
            parts.append(
                Text(printable(f"{submitter}: {usage.tasks:,} tasks, {usage.cpu_seconds:,.1f} CPU seconds"))
            )
        if not space.pipelines:
            parts.append(Text(f"{space.name}: no pipeline, {sum(space.kinds.values()):,} entries"))
        parts += [
            Text(printable(describe_stranded(kind, count)), "red") for kind, count in space.stranded.items()
        ]
    return Group(*parts, *([Text(footer)] if footer else []))


def describe_stranded(kind: str, count: int) -> str:
    return (
        f"{count:,} entries of the kind {kind!r} wait for a stage that no longer takes them;"
        f" add one with take: {{kind: {kind}}}"
    )


def _cells(stage: StageStatus) -> list[Text | str]:
    filled = min(-(-stage.depth * _BAR_WIDTH // stage.high), _BAR_WIDTH)
    colour = "red" if stage.depth >= stage.high else "yellow" if stage.depth > stage.low else "green"
    wanted = f">{stage.wanted}" if stage.wanted not in (None, stage.replicas) else ""
    return [
        f"{stage.depth:,}",
        Text.assemble(("#" * filled, colour), ("." * (_BAR_WIDTH - filled), "dim")),
        f"{stage.running:,}",
        f"{stage.done:,}",
        "" if stage.rate is None else f"{stage.rate:,.{0 if stage.rate >= 10 else 1}f}",
        f"{stage.replicas}{wanted}",
        f"{stage.failed:,}",
        Text(f"{stage.dead:,}", "red" if stage.dead else ""),
    ]


def _remarks(stage: StageStatus, now: float) -> Iterator[str]:
    if retry := stage.next_retry:
        when = f"attempt {retry.attempt} in {max(retry.at - now, 0):.0f} s"
        yield f"{stage.name}: {stage.delayed:,} to retry, {when}, after {retry.error[:200]}"
    if stage.gathered:
        yield f"{stage.name}: {stage.gathered:,} entries gathered"
    if stage.longest > 30:
        yield f"{stage.name}: an entry has been running for {stage.longest:,.0f} s"
    if stage.note:
        yield f"{stage.name}: {stage.note}"


async def sightings(stores: Sequence[Store], every: float) -> AsyncIterator[list[SpaceStatus]]:
    """With rates over the last few of them."""
    recent: deque[Sequence[SpaceStatus | None]] = deque([[None] * len(stores)], maxlen=8)
    while True:
        with suppress(Unavailable):
            seen = await asyncio.gather(*map(observe, stores, next((r for r in recent if any(r)), recent[0])))
            recent.append(seen)
            yield seen
        await asyncio.sleep(every)


async def follow(stores: Sequence[Store], footer: Callable[[], str] = str) -> None:
    """On a terminal a live table, and in a log a line every few seconds, if there is news."""
    if console.is_terminal:
        with Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        ) as live:
            async for spaces in sightings(stores, 0.25):
                live.update(render(spaces, footer()), refresh=True)
    said, said_at = "", time.monotonic()
    async for spaces in sightings(stores, 1):
        stages = [(stage, space.at) for space in spaces for p in space.pipelines for stage in p.stages]
        lines = [
            " | ".join(
                f"{s.name}: queue {s.depth:,}, {s.rate or 0:,.0f}/s, {s.replicas} replicas" for s, _ in stages
            )
        ]
        news = "\n".join(
            filter(None, [*lines, *(r for stage, at in stages for r in _remarks(stage, at)), footer()])
        )
        if news != said and time.monotonic() > said_at + _PLAIN_SECONDS:
            say(news)
            said, said_at = news, time.monotonic()
