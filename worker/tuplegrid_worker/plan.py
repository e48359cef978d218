"""Works out from a Pipeline what each stage takes and writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec

from tuplegrid_space.catalog import Queue, Route, Station
from tuplegrid_space.compute import CALL_KIND
from tuplegrid_space.outlet import Outlet, input_kind
from tuplegrid_space.template import matches, parse_where
from tuplegrid_worker.pipeline import Pipeline, Scale, Stage, Take, Write

# A worker is set up through its environment.
ASSIGNMENT_VARIABLE = "TUPLEGRID_STAGE"
REPLICA_VARIABLE = "TUPLEGRID_REPLICA"
CLIENT_VARIABLE = "TUPLEGRID_CLIENT"
FOLDER_VARIABLE = "TUPLEGRID_FOLDER"
GRACE_VARIABLE = "TUPLEGRID_GRACE"


class Assignment(msgspec.Struct, omit_defaults=True):
    """All that a worker is told. It leaves out what can change without restarting workers."""

    space: str
    pipeline: str
    stage: Stage
    queue: Queue
    outlet: Outlet

    @property
    def id(self) -> str:
        return f"{self.pipeline}/{self.stage.name}"


def sources(stages: Sequence[Stage]) -> dict[str, list[str]]:
    """For each stage, those whose outputs it takes through a connector, and so not by kind."""
    before: list[str] = []
    found = {}
    for stage in map(_completed, stages):
        found[stage.name] = (
            [] if stage.take and stage.take.kind else (stage.take and stage.take.from_) or before
        )
        before = [stage.name]
    return found


def assignments(pipeline: Pipeline) -> list[Assignment]:
    stages = {stage.name: _completed(stage) for stage in pipeline.spec.stages}
    fed_by = sources(pipeline.spec.stages)
    planned: list[Assignment] = []
    for stage in stages.values():
        writers = [stages[name] for name in fed_by[stage.name]]
        readers = [stages[name] for name, names in fed_by.items() if stage.name in names]
        queue = _queue(pipeline.name, stage, writers, planned[-1].outlet if planned else None)
        essentials = msgspec.structs.replace(
            stage,
            params=pipeline.spec.params | stage.params,
            watermarks=None,
            scale=Scale(),
            image=None,
            env=[],
            env_from=[],
            resources={},
            pod_template={},
        )
        outlet = _outlet(pipeline.name, stage, queue, readers)
        planned.append(Assignment(pipeline.space, pipeline.name, essentials, queue, outlet))
    return planned


def _completed(stage: Stage) -> Stage:
    if not stage.execute:
        return stage
    take, timeout = stage.take or Take(kind=CALL_KIND), stage.timeout or "1h"
    return msgspec.structs.replace(
        stage, take=take, write=Write(kind=f"{CALL_KIND}/outcome"), timeout=timeout
    )


def _own_kind(pipeline: str, stage: Stage) -> str:
    return f"{pipeline}/{stage.name}"


def _connector(pipeline: str, writer: Stage, reader: Stage) -> Queue:
    """A broadcast has a kind for each reader, so that its copies stay apart whatever is edited later."""
    kind = _own_kind(pipeline, writer) + (f"/to/{reader.name}" if writer.broadcasts else "")
    return Queue((kind,), parse_where(reader.take.where) if reader.take else {})


def _queue(pipeline: str, stage: Stage, writers: list[Stage], before: Outlet | None) -> Queue:
    where = parse_where(stage.take.where) if stage.take else {}
    if stage.take and stage.take.kind:
        kinds = [stage.take.kind]
    elif before and not stage.take and before.kind != _own_kind(pipeline, writers[0]):
        kinds, where = [before.kind], {field: {"eq": value} for field, value in before.set.items()}
    else:
        kinds = [] if before else [input_kind(pipeline)]
        kinds += [_connector(pipeline, writer, stage).kinds[0] for writer in writers]
    gathers = _own_kind(pipeline, stage) if stage.gather else ""
    return Queue(tuple(kinds), where, stage.state_by or stage.order_by or "", gathers)


def _outlet(pipeline: str, stage: Stage, queue: Queue, readers: list[Stage]) -> Outlet:
    named = stage.write.kind if stage.write else None
    fields = msgspec.json.decode(msgspec.json.encode(stage.write.set)) if stage.write else {}
    # A stage that picks a kind's entries by their fields moves them from state to state, so they keep it.
    picks = bool(queue.where) and not stage.gather and not (stage.take and not stage.take.kind)
    has_connector = stage.broadcasts or any(reader.take for reader in readers)
    moves_on = picks and not has_connector and (fields.keys() & queue.where.keys() or not readers)
    return Outlet(
        named or (queue.kinds[0] if moves_on else _own_kind(pipeline, stage)),
        recast=bool(readers or named),
        set=fields,
        onward=any(not (reader.take and reader.take.where) for reader in readers),
        copies=tuple(_connector(pipeline, stage, reader) for reader in readers if stage.broadcasts),
    )


def may_take(queue: Queue, outlet: Outlet) -> bool:
    """Whether the spec shows that outputs can go to this queue."""
    known = {field: tests for field, tests in queue.where.items() if field in outlet.set}
    return not outlet.kinds.isdisjoint(queue.kinds) and matches(known, outlet.set)


def takes_all_of(queue: Queue, outlet: Outlet) -> bool:
    """Whether the spec alone proves that every output goes to this queue."""
    return may_take(queue, outlet) and queue.where.keys() <= outlet.set.keys()


def upstream_of(target: Assignment, planned: Sequence[Assignment]) -> dict[str, Assignment]:
    """The stages from which the spec shows a way to this one."""
    found: dict[str, Assignment] = {}
    frontier = [target]
    while frontier:
        queue = frontier.pop().queue
        frontier += (
            new := [each for each in planned if each.id not in found and may_take(queue, each.outlet)]
        )
        found |= {each.id: each for each in new}
    return found


def _ignored_by(
    gather: Assignment, planned: Sequence[Assignment], fed_by: Mapping[str, list[str]]
) -> list[str]:
    upstream = upstream_of(gather, planned)
    if any(each.stage.take and not fed_by[each.stage.name] for each in [gather, *upstream.values()]):
        # Any handler can write a kind, so every stage counts, but for the gathers that wait for this one.
        return [each.id for each in planned[planned.index(gather) :] if each.stage.gather]
    return [each.id for each in planned if each.id not in upstream]


def route(pipeline: Pipeline) -> Route:
    planned, fed_by = assignments(pipeline), sources(pipeline.spec.stages)
    stations = []
    for stage, assignment in zip(pipeline.spec.stages, planned, strict=True):
        watermarks = stage.watermarks or pipeline.spec.watermarks
        feeds = [
            other.queue.id
            for other in planned
            if stage.name in fed_by[other.stage.name] or takes_all_of(other.queue, assignment.outlet)
        ]
        ignores = _ignored_by(assignment, planned, fed_by) if stage.gather else ()
        stations.append(
            Station(
                stage.name, assignment.queue, watermarks.high, watermarks.resume_at, (*feeds,), (*ignores,)
            )
        )
    return Route(stations, pipeline.spec.paused)
