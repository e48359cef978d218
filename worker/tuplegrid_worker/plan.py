"""Works out from a Pipeline what each stage takes and writes."""

from __future__ import annotations

import msgspec

from tuplegrid_space.catalog import Queue, Route, Station
from tuplegrid_space.outlet import Outlet, input_kind
from tuplegrid_space.template import matches, parse_where
from tuplegrid_worker.pipeline import CALL_KIND, Pipeline, Scale, Stage, Take, Write

ASSIGNMENT_VARIABLE = "TUPLEGRID_STAGE"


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


def assignments(pipeline: Pipeline) -> list[Assignment]:
    stages, planned = [_completed(stage) for stage in pipeline.spec.stages], []
    handed_on = Queue((input_kind(pipeline.name),))
    for stage, following in zip(stages, [*stages[1:], None], strict=True):
        queue = Queue((stage.take.kind,), parse_where(stage.take.where)) if stage.take else handed_on
        outlet = _outlet(pipeline.name, stage, queue, chained=bool(following and not following.take))
        own_kind = outlet.kind == _own_kind(pipeline.name, stage)
        handed_on = Queue((outlet.kind,), {} if own_kind else {f: {"eq": v} for f, v in outlet.set.items()})
        essentials = msgspec.structs.replace(
            stage,
            watermarks=None,
            scale=Scale(),
            image=None,
            env=[],
            env_from=[],
            resources={},
            pod_template={},
        )
        queue = Queue(queue.kinds, queue.where, stage.order_by or "")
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


def _outlet(pipeline: str, stage: Stage, queue: Queue, chained: bool) -> Outlet:
    named = stage.write.kind if stage.write else None
    fields = msgspec.json.decode(msgspec.json.encode(stage.write.set)) if stage.write else {}
    # A stage that picks entries by their fields moves them from state to state, so they keep their kind.
    moves_on = bool(queue.where) and (fields.keys() & queue.where.keys() or not chained)
    kind = named or (queue.kinds[0] if moves_on else _own_kind(pipeline, stage))
    return Outlet(kind, recast=chained or bool(named), set=fields, onward=chained)


def takes_all_of(queue: Queue, outlet: Outlet) -> bool:
    """Whether the spec alone proves that every output goes to this queue."""
    return (
        outlet.kind in queue.kinds
        and queue.where.keys() <= outlet.set.keys()
        and matches(queue.where, outlet.set)
    )


def route(pipeline: Pipeline) -> Route:
    planned = assignments(pipeline)
    stations = []
    for stage, assignment in zip(pipeline.spec.stages, planned, strict=True):
        watermarks = stage.watermarks or pipeline.spec.watermarks
        feeds = tuple(other.queue.id for other in planned if takes_all_of(other.queue, assignment.outlet))
        stations.append(Station(stage.name, assignment.queue, watermarks.high, watermarks.resume_at, feeds))
    return Route(stations, pipeline.spec.paused)
