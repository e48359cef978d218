"""`write`, `read`, `take`, `count` and `watch`: the space from a shell."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
import uvloop

from tuplegrid.cli.connecting import Server, SpaceName, State, open_spaces, server_url
from tuplegrid.cli.pipelines import Encoding, Input
from tuplegrid.cli.terminal import say, show_json
from tuplegrid.files.source import Source
from tuplegrid_space.entry import Fields
from tuplegrid_space.errors import Invalid, Missed
from tuplegrid_space.filing import draft
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.template import Template, parse_where

app = typer.Typer()

Kind = Annotated[str, typer.Argument(metavar="KIND")]
Conditions = Annotated[
    list[str] | None,
    typer.Argument(
        help="Such as status=new, 'size>=10' or 'url~http:%'. A value is JSON if it can be, or else text."
    ),
]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a match.")]
_TESTS = {"=": "eq", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "~": "like"}
# Not `n=>1`, `n!==1` or `n!=`: those are slips, and would match other entries than were meant.
_CONDITION = re.compile(r"\s*([^=!<>~]+?)\s*(~|(?:[!<>=]?=|[<>])(?![=<>]))(?!\s*$)(.+)", re.DOTALL)


def _template(kind: str, conditions: list[str] | None) -> Template[Fields]:
    where: dict[str, dict[str, Any]] = {}
    for condition in conditions or ():
        if not (parts := _CONDITION.fullmatch(condition)):
            raise Invalid(
                f"{condition!r} is no condition; write a field, one of {' '.join(_TESTS)}, and a value"
                " (in double quotes if it is empty, or begins with one of those)"
            )
        # A pattern's leading space is its own, unless there is one before the ~ too.
        text = parts[3] if condition.startswith(f"{parts[1]}~") else parts[3].lstrip()
        try:
            value = msgspec.json.decode(text, type=str if parts[2] == "~" else Any)
        except msgspec.DecodeError:
            value = text
        if (test := _TESTS[parts[2]]) in (tests := where.setdefault(parts[1], {})):
            raise Invalid(f"{parts[1]!r} is tested with {parts[2]} twice; give one such condition")
        tests[test] = value
    return Template(Template.of(kind).kind, parse_where(where), dict)


def _in_space(
    server: str | None,
    state: Path | None,
    name: str | None,
    act: Callable[[AsyncSpace], Awaitable[object]],
    *,
    create: bool = False,
) -> None:
    async def connect(url: str) -> None:
        async with open_spaces(url, name, create=create) as spaces:
            if len(spaces) != 1:
                raise Invalid(
                    f"name a space with --space (this server has: {', '.join(s.name for s in spaces) or 'none'})"
                )
            await act(spaces[0])

    with server_url(server, state) as url:
        uvloop.run(connect(url))


@app.command()
def write(
    kind: Kind,
    entry: Annotated[
        str | None, typer.Argument(metavar="[JSON]", help="One entry. By default, --input or stdin.")
    ] = None,
    input: Input = None,
    lease: Annotated[float | None, typer.Option(metavar="SECONDS", help="How long the entries stay.")] = None,
    delay: Annotated[float, typer.Option(metavar="SECONDS", help="How long until they appear.")] = 0,
    encoding: Encoding = "utf-8",
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Write entries: all of them, or none."""
    if entry and input:
        raise Invalid("give either one entry or --input")
    if entry:
        try:
            drafts = draft([msgspec.json.decode(entry, type=Fields)], kind, lease, delay)
        except (msgspec.DecodeError, RecursionError) as error:
            raise Invalid(f'the entry must be a JSON object, such as \'{{"url": "a"}}\': {error}') from None
    else:
        with closing(Source(input or "-", encoding)) as source, source.locating_errors():
            drafts = draft(source, kind, lease, delay)
        for each in drafts:
            each.text = source.is_table
        say(*source.notes)
    _in_space(server, state, space, lambda space: space.write_drafts(drafts), create=True)
    say(f"{sum(len(each.entries) for each in drafts):,} written")


def _show_found(entries: list[Fields]) -> None:
    if not entries:
        say("no entry matches")
        raise typer.Exit(1)
    for entry in entries:
        show_json(entry)


@app.command()
def read(
    kind: Kind,
    conditions: Conditions = None,
    timeout: Timeout = 0,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Print any matching entry. The exit status is 1 if there is none."""

    async def act(space: AsyncSpace) -> None:
        found = await space.read(_template(kind, conditions), timeout)
        _show_found([] if found is None else [found])

    _in_space(server, state, space, act, create=timeout > 0)


@app.command()
def take(
    kind: Kind,
    conditions: Conditions = None,
    limit: Annotated[int, typer.Option(metavar="N", help="The most to take.")] = 1,
    timeout: Timeout = 0,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Print matching entries, and remove them once they are printed. The exit status is 1 if there is none."""

    async def act(space: AsyncSpace) -> None:
        async with space.transaction() as transaction:
            _show_found(await transaction.take_many(_template(kind, conditions), limit, timeout))

    _in_space(server, state, space, act, create=timeout > 0)


@app.command()
def count(
    kind: Kind,
    conditions: Conditions = None,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Print how many entries match."""

    async def act(space: AsyncSpace) -> None:
        show_json(await space.count(_template(kind, conditions)))

    _in_space(server, state, space, act)


@app.command()
def watch(
    kind: Kind,
    conditions: Conditions = None,
    existing: Annotated[bool, typer.Option("--existing", help="Begin with those that are there.")] = False,
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Print matching entries as they are written, until Ctrl-C. It makes the space if there is none yet."""

    async def act(space: AsyncSpace) -> None:
        async with await (space.follow if existing else space.notify)(
            _template(kind, conditions)
        ) as listener:
            say(f"watching {kind} in {space.name}")
            while True:
                try:
                    show_json(await listener.get())
                except Missed as gap:
                    say(str(gap))

    _in_space(server, state, space, act, create=True)
