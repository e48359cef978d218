"""The `tuplegrid` command. Data goes to stdout; progress and logs go to stderr."""

from __future__ import annotations

import logging
import re
import signal
import sys
from collections import Counter
from importlib.metadata import version
from itertools import pairwise
from typing import Annotated

import typer

from tuplegrid.cli import dead, entries, pipelines, spaces
from tuplegrid.cli.connecting import hide_credentials
from tuplegrid.cli.terminal import LogHandler, say
from tuplegrid.files.sink import OutputClosed
from tuplegrid_space.errors import Invalid, TuplegridError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for commands in (pipelines.app, spaces.app, entries.app):
    app.add_typer(commands)
app.add_typer(dead.app, name="dead")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tuplegrid {version('tuplegrid')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """An exactly-once task grid on a tuple space.

    Exit status: 0 all done; 1 finished, with dead letters; 2 bad usage, spec or input; 3 the space cannot
    be reached.
    """


def _refuse_slips(arguments: list[str]) -> None:
    """Each of these would be accepted, and would act on other data than was meant."""
    for before, argument in pairwise(["tuplegrid", *arguments]):
        if not argument or re.fullmatch(r"--[a-z]+=", argument):
            option = argument.rstrip("=") or before
            what = f"the value of {option}" if re.fullmatch(r"--[a-z]+", option) else "an argument"
            raise Invalid(f"{what} is empty; is a variable unset?")
    options = Counter(each.partition("=")[0] for each in arguments if each.startswith("--"))
    for option, times in options.items():
        if times > 1:
            raise Invalid(f"{option} is given {times} times; give it once")
    if options["--server"] and options["--state"] and arguments[0] != "run":
        raise Invalid("--server and --state each name a server; give one")


def main() -> None:
    log = logging.getLogger("tuplegrid")
    log.addHandler(LogHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        _refuse_slips(sys.argv[1:])
        hide_credentials()
        app(prog_name="tuplegrid")
    except TuplegridError as error:
        say(f"error: {error}")
        if isinstance(error, OutputClosed):
            sys.exit(128 + signal.SIGPIPE)
        sys.exit(2 if isinstance(error, Invalid) else 3)
