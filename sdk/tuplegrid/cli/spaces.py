"""`status`, `top`, `delete-space`, `backup` and `restore`."""

from __future__ import annotations

import asyncio
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.filesize import decimal

from tuplegrid.cli import display
from tuplegrid.cli.connecting import Server, SpaceName, State, open_spaces, server_url
from tuplegrid.cli.terminal import say, show_json
from tuplegrid_space import backup, restore
from tuplegrid_space.errors import Invalid
from tuplegrid_space.status import observe

app = typer.Typer()

_RATE_SECONDS = 0.5


@app.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Show queues, rates and replicas."""

    async def look(url: str) -> None:
        async with open_spaces(url, space) as spaces:
            stores = [each.store for each in spaces]
            seen = await asyncio.gather(*map(observe, stores))
            if any(
                stage.replicas for each in seen for pipeline in each.pipelines for stage in pipeline.stages
            ):
                await asyncio.sleep(_RATE_SECONDS)
            seen = await asyncio.gather(*map(observe, stores, seen))
        if as_json:
            show_json({"spaces": seen})
        elif seen:
            Console(markup=False, highlight=False).print(display.render(seen))
        else:
            say("this server has no spaces yet")

    with server_url(server, state) as url:
        uvloop.run(look(url))


@app.command()
def top(server: Server = None, state: State = None, space: SpaceName = None) -> None:
    """Show queues, rates and replicas live, until Ctrl-C."""

    async def follow(url: str) -> None:
        async with open_spaces(url, space) as spaces:
            await display.follow([each.store for each in spaces])

    with server_url(server, state) as url:
        uvloop.run(follow(url))


@app.command()
def delete_space(
    name: Annotated[str, typer.Argument(metavar="SPACE")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    server: Server = None,
    state: State = None,
) -> None:
    """Delete a space with all its entries, for good."""

    async def delete(url: str) -> None:
        async with open_spaces(url, name) as (space,):
            if any(
                stage.replicas for pipeline in (await space.status()).pipelines for stage in pipeline.stages
            ):
                raise Invalid(f"workers are running in {name!r}; stop or delete its pipelines first")
            entries = sum((await space.store.census(exact=True)).cells.values())
            if not (
                yes
                or await asyncio.to_thread(
                    typer.confirm, f"Delete {name} and its {entries:,} entries?", err=True
                )
            ):
                raise Invalid("nothing was deleted")
            await space.store.bucket.destroy()
            say(f"deleted {name} and its {entries:,} entries")

    with server_url(server, state) as url:
        uvloop.run(delete(url))


@app.command("backup")
def back_up(
    name: Annotated[str, typer.Argument(metavar="SPACE")],
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    server: Server = None,
    state: State = None,
) -> None:
    """Copy a space to a file, as it is at one moment. It may be in use."""
    with server_url(server, state) as url:
        say(f"saved {_describe(backup.back_up(url, name, file))}")


@app.command("restore")
def restore_(
    file: Annotated[Path, typer.Argument(metavar="FILE")], server: Server = None, state: State = None
) -> None:
    """Bring a space back from a backup. No space of its name may exist."""
    with server_url(server, state, create=True) as url:
        say(f"restored {_describe(restore.restore(url, file))}")


def _describe(summary: backup.Summary) -> str:
    moment = datetime.fromtimestamp(summary.at, UTC)
    return f"{summary.space} as of {moment:%Y-%m-%d %H:%M:%S} UTC ({decimal(summary.size)})"
