"""What is going on in a space: the one picture behind the commands, the metrics and the operator."""

from __future__ import annotations

import msgspec

from tuplegrid_space.catalog import Catalog, Station
from tuplegrid_space.census import Census, Report
from tuplegrid_space.change import Change
from tuplegrid_space.holders import is_timed
from tuplegrid_space.keys import NONE, Key, Phase, State, token_name
from tuplegrid_space.messages import Write
from tuplegrid_space.search import READABLE
from tuplegrid_space.store import Store
from tuplegrid_space.tallies import CPU_SECONDS, FEEDS, TASKS, Outcome


class Verdict(msgspec.Struct, omit_defaults=True):
    """What the scaler wants for a stage, and what keeps it from wanting more."""

    wanted: int
    note: str = ""


class NextRetry(msgspec.Struct):
    error: str
    attempt: int
    at: float


class StageStatus(msgspec.Struct, kw_only=True):
    name: str
    depth: int
    """Waiting plus running."""
    running: int
    delayed: int
    parked: int
    """Waiting for their turn in an ordered group, or as a gather's barriers."""
    gathered: int
    high: int
    low: int
    replicas: int
    slots: int
    held_back: bool
    longest: float
    done: int
    failed: int
    dead: int
    feeds: list[str]
    rate: float | None = None
    wanted: int | None = None
    note: str = ""
    next_retry: NextRetry | None = None
    reports: list[Report] = []
    tallies: dict[str, float] = {}


class PipelineStatus(msgspec.Struct):
    name: str
    paused: bool
    stages: list[StageStatus]


class Usage(msgspec.Struct):
    tasks: int = 0
    cpu_seconds: float = 0


class SpaceStatus(msgspec.Struct):
    name: str
    at: float
    pipelines: list[PipelineStatus]
    kinds: dict[str, int]
    """Readable entries."""
    stranded: dict[str, int]
    """By kind, the entries that were on their way to a stage which no longer takes them."""
    transactions: int = 0
    usage: dict[str, Usage] = {}
    """Of the stages that run submitted code, by submitter."""


def summarize(space: str, catalog: Catalog, census: Census) -> SpaceStatus:
    pipelines = [
        PipelineStatus(name, route.paused, [_stage(catalog, census, name, each) for each in route.stations])
        for name, route in catalog.pipelines.items()
    ]
    status = SpaceStatus(space, census.at, pipelines, {}, {})
    for cell, count in census.cells.items():
        kind = token_name(cell.kind)
        if cell.state in READABLE:
            status.kinds[kind] = status.kinds.get(kind, 0) + count
            if cell.phase == Phase.WORK and cell.lane == NONE:
                status.stranded[kind] = status.stranded.get(kind, 0) + count
    status.transactions = sum(
        len(r.holds) for r in census.receipts.values() if r.alive_until > census.at and not r.report
    )
    status.transactions += sum(is_timed(cell.mark) for cell in census.cells if cell.state == State.HELD)
    for totals in census.tallies.values():
        for submitter in (name.removeprefix(TASKS) for name in totals if name.startswith(TASKS)):
            usage = status.usage.setdefault(submitter, Usage())
            usage.tasks += int(totals[TASKS + submitter])
            usage.cpu_seconds += totals.get(CPU_SECONDS + submitter, 0)
    return status


def fed_queues(station: Station, tallies: dict[str, float]) -> set[str]:
    """The queues that a stage writes to, by its spec or by what it has done."""
    return {*station.feeds, *(name.removeprefix(FEEDS) for name in tallies if name.startswith(FEEDS))}


def _stage(catalog: Catalog, census: Census, pipeline: str, station: Station) -> StageStatus:
    stage = f"{pipeline}/{station.name}"
    states, tallies, reports = (
        census.states(station.queue.id),
        census.tallies.get(stage, {}),
        census.reports(stage),
    )
    fed = fed_queues(station, tallies)
    return StageStatus(
        name=station.name,
        depth=states.total(),
        running=min(sum(report.busy for report in reports), states.total()),
        delayed=states[State.LATER],
        parked=states[State.PARKED] + states[State.UNSEALED] + states[State.WAITING],
        gathered=sum(
            n
            for cell, n in census.cells.items()
            if cell.phase == Phase.GATHERED and cell.lane == station.queue.id
        ),
        high=station.high,
        low=station.low,
        replicas=len(reports),
        slots=sum(report.slots for report in reports if not report.draining),
        held_back=any(report.held_back for report in reports),
        longest=max((census.at - report.busy_since for report in reports if report.busy_since), default=0),
        done=int(tallies.get(Outcome.DONE, 0)),
        failed=int(tallies.get(Outcome.FAILED, 0)),
        dead=sum(
            n
            for cell, n in census.cells.items()
            if cell.phase == Phase.DEAD and token_name(cell.mark) == stage
        ),
        feeds=[name for name, other in catalog.stations.items() if other.queue.id in fed],
        reports=reports,
        tallies=tallies,
    )


async def observe(store: Store, earlier: SpaceStatus | None = None) -> SpaceStatus:
    """The summary, with what the scaler wants, what is being retried, and rates since `earlier`."""
    census, catalog = await store.census(exact=True), store.catalog
    status = summarize(store.bucket.space, catalog, census)
    before = {(p.name, s.name): s.done for p in earlier.pipelines for s in p.stages} if earlier else {}
    for pipeline in status.pipelines:
        record = await store.bucket.last(_verdicts_key(pipeline.name))
        verdicts = msgspec.json.decode(record.data or b"{}", type=dict[str, Verdict])
        for stage, station in zip(pipeline.stages, catalog.pipelines[pipeline.name].stations, strict=True):
            if verdict := verdicts.get(stage.name):
                stage.wanted, stage.note = verdict.wanted, verdict.note
            if stage.delayed:
                stage.next_retry = await _next_retry(store, census, station.queue.id)
            if earlier and (pipeline.name, stage.name) in before and status.at > earlier.at:
                stage.rate = (stage.done - before[pipeline.name, stage.name]) / (status.at - earlier.at)
    return status


async def _next_retry(store: Store, census: Census, queue: str) -> NextRetry | None:
    cells = [cell for cell in census.cells if cell.state == State.LATER and queue in cell.queues]
    soonest: Key = min(cells, key=lambda cell: int(cell.mark))
    for stored in await anext(store.scan(soonest, page=1), []):
        if stored.pack.failure:
            return NextRetry(stored.pack.failure.error, stored.pack.attempts + 1, stored.pack.due)
    return None


def _verdicts_key(pipeline: str) -> str:
    return f"n.scale.{pipeline}"


async def publish_verdicts(store: Store, pipeline: str, verdicts: dict[str, Verdict]) -> None:
    """With none, the key is removed."""
    data = msgspec.json.encode(verdicts) if verdicts else b""
    await store.commit(Change(notes=[Write(_verdicts_key(pipeline), data)]))
