"""How a command finds its server and its space."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tuplegrid.server.embedded import EmbeddedServer
from tuplegrid.server.state import DEFAULT_ROOT, InUse, StateFolder
from tuplegrid.server.tunnel import SCHEME, tunnel
from tuplegrid_space.address import URL_VARIABLE, Address
from tuplegrid_space.bucket import list_spaces
from tuplegrid_space.errors import Invalid
from tuplegrid_space.link import Link
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.store import PATIENCE, Store

Server = Annotated[
    str | None,
    typer.Option(
        "--server",
        envvar=URL_VARIABLE,
        metavar="URL",
        help="NATS with its credentials, or k8s://NAMESPACE/RELEASE.",
    ),
]
State = Annotated[
    Path | None,
    typer.Option("--state", metavar="DIR", help="A local state folder. By default, one under ./.tuplegrid."),
]
SpaceName = Annotated[
    str | None,
    typer.Option(
        "--space", envvar="TUPLEGRID_SPACE", metavar="NAME", help="Needed if the server has several."
    ),
]


_has_credentials = re.compile(r"(nats|tls|k8s)://.*@", re.DOTALL).match


def hide_credentials() -> None:
    """Every user can read a command line, so start again with the URL in the environment instead."""
    arguments = sys.orig_argv
    for start, argument in enumerate(arguments):
        if argument.partition("=")[0] == "--server":
            end = start + (1 if "=" in argument else 2)
            if "@" in (url := "=".join(arguments[start:end]).partition("=")[2]):
                rest = arguments[:start] + arguments[end:]
                os.execve(sys.executable, rest, os.environ | {URL_VARIABLE: url})
        elif _has_credentials(argument):  # any other complaint would quote it
            raise Invalid(f"a server's URL goes after --server, or in {URL_VARIABLE}")


@contextmanager
def server_url(server: str | None, state: Path | None, *, create: bool = False) -> Iterator[str]:
    """The server named; or else that of a local state folder, which is started if it is not running.

    With `create`, the folder may be new.
    """
    if server and not state:
        with tunnel(server) if server.startswith(SCHEME) else nullcontext(server) as url:
            yield url
        return
    found = [state] if state else sorted(file.parent for file in DEFAULT_ROOT.glob("*/url"))
    if len(found) > 1:
        raise Invalid(
            f"there are several state folders here ({', '.join(map(str, found))}); choose one with --state"
        )
    if not found or not (create or (found[0] / "url").exists()):
        raise Invalid(
            f"no server is named and no run has kept its state here; give --server or --state, or set {URL_VARIABLE}"
        )
    folder = StateFolder(found[0], patience=0)
    with ExitStack() as stack:
        try:
            url = stack.enter_context(EmbeddedServer(stack.enter_context(folder))).url
        except InUse:
            url = folder.read("url") or ""
        yield url


@asynccontextmanager
async def open_spaces(url: str, name: str | None, *, create: bool = False) -> AsyncIterator[list[AsyncSpace]]:
    """The one named, or all on the server."""
    async with AsyncExitStack() as stack:
        names = [name] if name else await _all_spaces(url)
        yield [await stack.enter_async_context(AsyncSpace(Store(each, url, create=create))) for each in names]


async def _all_spaces(url: str) -> list[str]:
    link = await Link(Address.parse(url), PATIENCE).open()
    try:
        return sorted(await list_spaces(link))
    finally:
        await link.close()
