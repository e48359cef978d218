"""`dead list`, `dead retry` and `dead drop`."""

from __future__ import annotations

import textwrap
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer
import uvloop

from tuplegrid.cli.connecting import Server, SpaceName, State, open_spaces, server_url
from tuplegrid.cli.terminal import say, show, show_json
from tuplegrid_space.dead import DeadLetter, DeadLetters, names_stage
from tuplegrid_space.errors import Invalid

app = typer.Typer(help="Entries that a stage has given up on.", no_args_is_help=True)

Ids = Annotated[list[str] | None, typer.Argument(help="Only these, as `dead list` shows them.")]
Stage = Annotated[str | None, typer.Option(metavar="NAME", help="Only this stage's.")]
Job = Annotated[str | None, typer.Option(metavar="ID", help="Only this job's.")]


def _in_each_space(
    server: str | None,
    state: Path | None,
    space: str | None,
    stage: str | None,
    act: Callable[[DeadLetters], Awaitable[int]],
) -> int:
    async def total(url: str) -> int:
        async with open_spaces(url, space) as spaces:
            count = sum([await act(each.dead) for each in spaces])
            known = sorted(name for each in spaces for name in each.store.catalog.stations)
        # A stage that has been removed can still have dead letters.
        if not count and stage is not None and not any(names_stage(stage, name) for name in known):
            raise Invalid(f"there is no stage named {stage!r} (stages here: {', '.join(known) or 'none'})")
        return count

    with server_url(server, state) as url:
        return uvloop.run(total(url))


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

    async def print_all(dead: DeadLetters) -> int:
        count = 0
        async for letter in dead.list(stage=stage, job=job, ids=ids or ()):
            show_json(letter) if as_json else show(_describe(letter))
            count += 1
        return count

    say(f"{_in_each_space(server, state, space, stage, print_all):,} dead letter(s)")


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
    count = _in_each_space(
        server, state, space, stage, lambda dead: dead.retry(stage=stage, job=job, ids=ids or ())
    )
    _report(count, ids, "put back")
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
    count = _in_each_space(
        server, state, space, stage, lambda dead: dead.drop(stage=stage, job=job, ids=ids or ())
    )
    _report(count, ids, "dropped")


def _report(count: int, ids: list[str] | None, done: str) -> None:
    say(f"{count:,} dead letter(s) {done}")
    if count < len(set(ids or ())):
        raise Invalid(
            f"{len(set(ids or ())) - count} of those ids name no dead letter; see `tuplegrid dead list`"
        )
