"""`dead list`, `dead retry` and `dead drop`."""

from __future__ import annotations

import textwrap
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated, TypedDict

import msgspec
import typer
import uvloop

from tuplegrid.cli.connecting import Server, SpaceName, State, open_spaces, server_url
from tuplegrid.cli.terminal import say, show, show_json
from tuplegrid_space.dead import DeadLetter, DeadLetters, names_stage
from tuplegrid_space.errors import Invalid
from tuplegrid_space.space import AsyncSpace

app = typer.Typer(help="Entries that a stage has given up on.", no_args_is_help=True)

Ids = Annotated[list[str] | None, typer.Argument(help="Only these, as `dead list` shows them.")]
Stage = Annotated[str | None, typer.Option(metavar="NAME", help="Only this stage's.")]
Job = Annotated[str | None, typer.Option(metavar="ID", help="Only this job's.")]


class Selection(TypedDict):
    stage: str | None
    job: str | None
    ids: set[str] | None


def _in_each_space(
    server: str | None,
    state: Path | None,
    space: str | None,
    selection: Selection,
    act: Callable[[DeadLetters], Awaitable[int]],
) -> int:
    async def total(url: str) -> int:
        async with open_spaces(url, space) as spaces:
            await _check(spaces, selection)
            return sum([await act(each.dead) for each in spaces])

    with server_url(server, state) as url:
        return uvloop.run(total(url))


async def _check(spaces: list[AsyncSpace], selection: Selection) -> None:
    stage, ids = selection["stage"], selection["ids"]
    known = sorted(name for space in spaces for name in space.store.catalog.stations)
    # A stage that has been removed can still have dead letters.
    if not (
        stage is None
        or any(names_stage(stage, name) for name in known)
        or any([await space.dead.count(stage=stage) for space in spaces])
    ):
        raise Invalid(f"there is no stage named {stage!r} (stages here: {', '.join(known) or 'none'})")
    if ids and (missing := ids - {one.id for space in spaces async for one in space.dead.list(**selection)}):
        among = " among those selected" * bool(stage or selection["job"])
        raise Invalid(f"no dead letter{among} has the id {min(missing)!r}; nothing was changed")


def _describe(letter: DeadLetter) -> str:
    entry = "(over 512 KiB)" if letter.entry is None else msgspec.json.encode(letter.entry).decode()
    heading = f"{letter.id}  {letter.stage}  {datetime.fromtimestamp(letter.at):%F %T}"
    heading += f"  attempts: {letter.attempts}  job: {letter.job or 'none'}"
    details = [
        f"entry: {entry[:500]}{'...' * (len(entry) > 500)}",
        f"error: {letter.error}",
        letter.traceback,
    ]
    return f"{heading}\n{textwrap.indent(chr(10).join(details), '    ')}"


@app.command("list")
def list_(
    ids: Ids = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    stage: Stage = None,
    job: Job = None,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Show them, with their tracebacks."""
    selection = Selection(stage=stage, job=job, ids=set(ids) if ids else None)

    async def print_all(dead: DeadLetters) -> int:
        count = 0
        async for letter in dead.list(**selection):
            show_json(letter) if as_json else show(_describe(letter))
            count += 1
        return count

    say(f"{_in_each_space(server, state, space, selection, print_all):,} dead letter(s)")


@app.command()
def retry(
    ids: Ids = None,
    stage: Stage = None,
    job: Job = None,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Put them back in their queues, with all their attempts. By default, all of them."""
    selection = Selection(stage=stage, job=job, ids=set(ids) if ids else None)
    count = _in_each_space(server, state, space, selection, lambda dead: dead.retry(**selection))
    say(f"{count:,} dead letter(s) put back")
    if count:
        say(
            "give the last run's command again to finish its own; for others, `submit PIPELINE --job ID` collects"
        )


@app.command()
def drop(
    ids: Ids = None,
    stage: Stage = None,
    job: Job = None,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Delete them for good. By default, all of them."""
    selection = Selection(stage=stage, job=job, ids=set(ids) if ids else None)
    count = _in_each_space(server, state, space, selection, lambda dead: dead.drop(**selection))
    say(f"{count:,} dead letter(s) dropped")
