"""Applies the rule to one pipeline: keeps it registered in its space, observes it, and publishes the verdicts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from tuplegrid_operator.rule import AT_MAX, Bounds, Memory, Observation, decide
from tuplegrid_space import tallies
from tuplegrid_space.status import SpaceStatus, StageStatus, Verdict, publish_verdicts, summarize
from tuplegrid_space.store import Store
from tuplegrid_worker.pipeline import Pipeline, Stage, to_per_second, to_seconds
from tuplegrid_worker.plan import route


class Scaler:
    def __init__(self, store: Store, pipeline: Pipeline, cpus: int | None = None) -> None:
        """With `cpus`, no stage grows beyond that many replicas."""
        self.stages: dict[str, StageStatus] = {}
        self.status: SpaceStatus | None = None
        self._store = store
        self._cpus = cpus
        self._memories: dict[str, Memory] = defaultdict(Memory)
        self._published: dict[str, Verdict] = {}
        self.edit(pipeline)

    def edit(self, pipeline: Pipeline) -> None:
        self._pipeline, self._route = pipeline, route(pipeline)

    async def register(self) -> None:
        name = self._pipeline.name
        if self._store.catalog.pipelines.get(name) != self._route:
            await self._store.update_catalog(lambda catalog: catalog.with_route(name, self._route))

    async def unregister_if_empty(self) -> None:
        """Queues with entries stay, or half-processed entries would be taken for results."""
        name, census = self._pipeline.name, await self._store.census(exact=True)
        await publish_verdicts(self._store, name, {})
        if not any(census.depth(station.queue.id) for station in self._route.stations):
            await self._store.update_catalog(lambda catalog: catalog.with_route(name, None))

    async def decide(self, replicas: Mapping[str, int]) -> dict[str, Verdict]:
        """Raises Unavailable if the space cannot be observed, in which case nothing should change."""
        census = await self._store.census(exact=True)
        await self.register()
        self.status = summarize(self._store.bucket.space, self._store.catalog, census)
        self.stages = {
            s.name: s for p in self.status.pipelines if p.name == self._pipeline.name for s in p.stages
        }
        verdicts = {
            stage.name: self._verdict(stage, self.stages[stage.name], census.at, replicas.get(stage.name, 0))
            for stage in self._pipeline.spec.stages
            if stage.name in self.stages
        }
        if verdicts != self._published:
            self._store.in_background(publish_verdicts(self._store, self._pipeline.name, verdicts))
            self._published = verdicts
        return verdicts

    def _verdict(self, stage: Stage, status: StageStatus, at: float, replicas: int) -> Verdict:
        if self._pipeline.spec.paused:
            return Verdict(0, "paused")
        bounds = Bounds(
            min=stage.scale.min,
            max=max(stage.scale.min, min(stage.scale.max, self._cpus or stage.scale.max)),
            idle=to_seconds(stage.scale.idle),
            concurrency=stage.concurrency,
            batch=stage.batch or 1,
            rate_limit=to_per_second(stage.rate_limit) if stage.rate_limit else math.inf,
        )
        serving = [report for report in status.reports if not report.draining]
        draining = sum(report.busy for report in status.reports if report.draining)
        seen = Observation(
            at=at,
            depth=status.depth,
            high=status.high,
            low=status.low,
            not_due=min(status.delayed + status.parked + draining, status.depth),
            replicas=replicas,
            ready=min(len(serving), replicas),
            busy_replicas=min(sum(report.busy > 0 for report in serving), status.depth, replicas),
            busy_slots=status.running,
            longest=status.longest,
            held_back=status.held_back,
            calls=tallies.calls(status.tallies),
            busy_seconds=status.tallies.get(tallies.seconds(tallies.HANDLER), 0),
        )
        decision = decide(bounds, seen, self._memories[stage.name])
        self._memories[stage.name] = decision.memory
        if decision.note == AT_MAX and bounds.max < stage.scale.max:
            return Verdict(
                decision.replicas, "one replica for each CPU; if it mostly waits, raise concurrency"
            )
        return Verdict(decision.replicas, decision.note)
