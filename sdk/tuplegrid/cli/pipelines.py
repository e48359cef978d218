"""`run`, `submit`, `server` and `validate`."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from tuplegrid.cli import running
from tuplegrid.cli.connecting import Server, SpaceName, State, open_spaces, server_url
from tuplegrid.cli.terminal import say, show
from tuplegrid.files.pipeline import load
from tuplegrid.files.sink import Sink
from tuplegrid.files.source import Source
from tuplegrid.server.embedded import EmbeddedServer
from tuplegrid.server.state import DEFAULT_ROOT, StateFolder
from tuplegrid.transfer import Transfer, check_source
from tuplegrid_space.errors import Invalid
from tuplegrid_space.feeder import Inlet
from tuplegrid_space.keys import Key
from tuplegrid_space.service.keeper import Keeper
from tuplegrid_space.space import AsyncSpace
from tuplegrid_worker.plan import route

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE", help="A Pipeline, as YAML.")]
Input = Annotated[
    str | None,
    typer.Option(
        "--input", metavar="F", help="JSON Lines, a JSON array, or CSV/TSV with a header; - is stdin."
    ),
]
Output = Annotated[
    str | None,
    typer.Option("--output", metavar="F", help="For the results, as JSON Lines. By default, stdout."),
]
Encoding = Annotated[str, typer.Option(metavar="NAME", help="The input's encoding.")]
Listen = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="For the dashboard, the HTTP API and the metrics.")
]


def _open_sink(stack: ExitStack, output: str | None, source: Source | None) -> Sink:
    if output and output.endswith((".py", ".yaml", ".yml")) and Path(output).exists():
        raise Invalid(f"{output} looks like a source file, and results are JSON Lines; name another --output")
    sink = stack.enter_context(closing(Sink(output or "-")))
    if source and sink.is_file and os.path.samestat(sink.status, source.status):
        raise Invalid(f"{output} is the input too; name another --output")
    return sink


@app.command()
def run(
    file: File,
    input: Input = None,
    output: Output = None,
    state: State = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Discard an unfinished run, and the stages' state.")
    ] = False,
    encoding: Encoding = "utf-8",
    server: Server = None,
    listen: Listen = "127.0.0.1:0",
) -> None:
    """Run a pipeline on this machine. If it is interrupted, the same command resumes it.

    With no --input it serves until stopped.
    """
    loaded = load(file)
    pipeline = loaded.pipeline
    if output and not input:
        raise Invalid(
            "--output needs --input; a pipeline that serves leaves each job's results to whoever submitted it"
        )
    if output and Path(output).resolve() == file.resolve():
        raise Invalid(f"{output} is the Pipeline; name another --output")
    if input and pipeline.spec.paused:
        raise Invalid(f"{file}: spec.paused is true, so this input would never finish; set it to false")
    with ExitStack() as stack:
        files = None
        if input:
            source = stack.enter_context(closing(Source(input, encoding)))
            total = check_source(
                source, Inlet(pipeline.name, route(pipeline).stations[0].queue, text=source.is_table)
            )
            files = running.Files(source, _open_sink(stack, output, source), total)
        folder = stack.enter_context(StateFolder(state or DEFAULT_ROOT / pipeline.name))
        raise typer.Exit(uvloop.run(running.run(loaded, folder, server, listen, files, fresh)))


@app.command()
def submit(
    pipeline: Annotated[str, typer.Argument(metavar="PIPELINE", help="Its name, or its YAML file.")],
    input: Input = None,
    output: Output = None,
    detach: Annotated[bool, typer.Option("--detach", help="Only feed it, and print the job's id.")] = False,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="In place of --input: append this job's results.")
    ] = None,
    seal: Annotated[
        bool, typer.Option("--seal", help="With --job: let its gather stages fire with what was fed.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="With --job: remove all that is left of it.")
    ] = False,
    encoding: Encoding = "utf-8",
    server: Server = None,
    state: State = None,
    space: SpaceName = None,
) -> None:
    """Feed a pipeline that runs elsewhere, and collect the results of this input only."""
    if bool(input) == bool(job) or (detach and (job or output)):
        raise Invalid("give --input (with --output or --detach), or --job")
    if (seal or cancel) and (not job or (cancel and (seal or output))):
        raise Invalid("give --job with --seal, or --job with --cancel alone")
    if pipeline.endswith((".yaml", ".yml")):
        declared = load(Path(pipeline)).pipeline
        pipeline, space = declared.name, space or declared.space

    async def transfer(url: str, stack: ExitStack) -> int:
        async with open_spaces(url, space) as spaces:
            home = _home_of(pipeline, spaces)
            if job and cancel:
                if not await anext(home.store.scan(Key(job=home.job(job).id), page=1), None):
                    say(f"nothing of that job is in the space {home.name}")
                await home.job(job).cancel()
                return 0
            if job and seal:
                await home.job(job).seal()
            source, total = None, None
            if input:
                source = stack.enter_context(closing(Source(input, encoding)))
                total = check_source(source, (await home.feeder(pipeline, text=source.is_table)).inlet)
            sink = None if detach else _open_sink(stack, output, source)
            return await running.submit(home, Transfer(home, pipeline, source, sink, job), total, detach)

    with ExitStack() as stack:
        raise typer.Exit(uvloop.run(transfer(stack.enter_context(server_url(server, state)), stack)))


def _home_of(pipeline: str, spaces: list[AsyncSpace]) -> AsyncSpace:
    homes = [space for space in spaces if pipeline in space.store.catalog.pipelines]
    if len(homes) > 1:
        raise Invalid(
            f"{pipeline!r} is in several spaces ({', '.join(s.name for s in homes)}); choose with --space"
        )
    if not homes:
        known = ", ".join(name for space in spaces for name in space.store.catalog.pipelines) or "none"
        raise Invalid(f"there is no pipeline named {pipeline!r} (there are: {known}); run or apply it first")
    return homes[0]


@app.command("server")
def server_(
    state: State = None,
    listen: Listen = "127.0.0.1:0",
    external: Annotated[
        bool, typer.Option("--external", help="Start no NATS, and serve the one in TUPLEGRID_URL.")
    ] = False,
) -> None:
    """Run the embedded NATS and the space service. The first line on stdout is the URL to connect to."""

    async def serve(url: str | None, folder: StateFolder | None) -> None:
        with running.Interrupts() as interrupts:
            async with running.service(Keeper(url), listen, folder):
                if url:
                    show(url)
                await interrupts.next()

    if external:
        return uvloop.run(serve(None, None))
    with StateFolder(state or DEFAULT_ROOT / "_server") as folder, EmbeddedServer(folder) as embedded:
        return uvloop.run(serve(embedded.url, folder))


@app.command()
def validate(
    file: File,
    imports: Annotated[bool, typer.Option(help="Import the handlers too.")] = True,
) -> None:
    """Check a Pipeline without running it."""
    loaded = load(file)
    if imports:
        uvloop.run(loaded.check_handlers())
    say(f"{file} is valid: {' > '.join(stage.name for stage in loaded.pipeline.spec.stages)}")
