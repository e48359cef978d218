"""One Pipeline on the cluster: observes its space, sizes its Deployments, and reports its status."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from tuplegrid_operator.cluster import health
from tuplegrid_operator.cluster.api import Api, ApiError, Picture
from tuplegrid_operator.cluster.health import Finding, StageState, Status, trouble
from tuplegrid_operator.cluster.manifests import Object, Settings, deployment, revision_of
from tuplegrid_operator.cluster.workload import Workload, stage_of
from tuplegrid_operator.scaler import Scaler
from tuplegrid_space.errors import Invalid, TuplegridError
from tuplegrid_space.status import Verdict
from tuplegrid_space.store import Store
from tuplegrid_worker.nesting import flatten
from tuplegrid_worker.pipeline import Pipeline, Stage
from tuplegrid_worker.plan import assignments
from tuplegrid_worker.validation import to_pipeline

log = logging.getLogger("tuplegrid")

_PATIENCE = 5.0
_FIGURES_SECONDS = 2.0
"""The status is written at once when its conditions change, and at most this often when only figures do."""

FindBody = Callable[[str, str], Object | None]
"""A Pipeline by its namespace and name."""


def _version_of(body: Object | None) -> object:
    return body and (body["metadata"]["uid"], body["metadata"]["generation"])


class Reconciler:
    def __init__(self, settings: Settings, api: Api, picture: Picture, body: Object, find: FindBody) -> None:
        self.body = body
        self._find = find
        self._settings = settings
        self._api = api
        self._picture = picture
        self._versions: dict[str, object] = {}
        """Of this Pipeline and those nested in it, by name, when it was last adopted."""
        self._pipeline: Pipeline | None = None
        self._workloads: dict[str, Workload] = {}
        self._store: Store | None = None
        self._scaler: Scaler | None = None
        self._status = msgspec.convert(body.get("status", {}), Status)
        self._status_at = 0.0
        self._stages = {stage.name: stage for stage in self._status.stages}

    async def step(self) -> None:
        body = self.body
        try:
            if not self._status.conditions:
                await self._report(body, Finding("Starting", "the workers are being created"))
            try:
                finding = await self._reconcile(body)
            except Invalid as error:
                finding = trouble("InvalidSpec", str(error))
            await self._report(body, finding)
        except ApiError as error:
            log.log(
                logging.DEBUG if error.status in (404, 409) else logging.WARNING,
                "%s: %s",
                body["metadata"]["name"],
                error,
            )

    async def _reconcile(self, body: Object) -> Finding:
        """A bad edit, or a space that cannot be observed, changes nothing that is running."""
        pipeline = await self._adopt(body)
        try:
            verdicts = await self._decide(pipeline)
        except TuplegridError as error:
            return trouble("SpaceUnreachable", str(error))
        for live in list(self._picture.owned.get(body["metadata"]["uid"], {}).values()):
            if stage_of(live) not in self._workloads and not (meta := live["metadata"]).get(
                "deletionTimestamp"
            ):
                await self._api.delete_deployment(meta["namespace"], meta["name"], meta["uid"])
                self._picture.saw_deployment(live, deleted=True)
        findings = await asyncio.gather(
            *(self._keep(pipeline, s, verdicts[s.name]) for s in pipeline.spec.stages)
        )
        if problems := [finding for finding in findings if finding]:
            return max(problems, key=lambda finding: finding.stalled)
        if pipeline.spec.paused:
            return Finding("Paused", "spec.paused is true; entries wait", ready=True)
        return Finding("Running", "every stage can run", ready=True)

    async def _adopt(self, body: Object) -> Pipeline:
        meta = body["metadata"]
        find = partial(self._find, meta["namespace"])
        if self._pipeline and all(_version_of(find(name)) == seen for name, seen in self._versions.items()):
            return self._pipeline
        versions: dict[str, object] = {}

        def read(name: str) -> Pipeline:
            if not (found := body if name == meta["name"] else find(name)):
                raise Invalid(f"there is no Pipeline named {name!r} in this namespace; apply it")
            versions[name] = _version_of(found)
            return to_pipeline({key: value for key, value in found.items() if key != "status"})

        pipeline = flatten(read(meta["name"]), lambda nested, _: read(nested.name)).pipeline
        if (
            meta["namespace"] != self._settings.namespace
        ):  # or equal names in two namespaces would share a space
            pipeline.spec.space = f"{meta['namespace']}_{pipeline.space}"
        try:
            wanted = [
                deployment(self._settings, pipeline, meta["uid"], stage, assignment)
                for stage, assignment in zip(pipeline.spec.stages, assignments(pipeline), strict=True)
            ]
        except (TypeError, KeyError, AttributeError):
            raise Invalid("a podTemplate is not shaped like one: it has `metadata` and `spec`") from None
        if self._pipeline and self._pipeline.space != pipeline.space:
            await self.leave()
        self._workloads = {stage_of(each): Workload(self._api, self._picture, body, each) for each in wanted}
        self._stages = {name: state for name, state in self._stages.items() if name in self._workloads}
        self._pipeline, self._versions = pipeline, versions
        if self._scaler:
            self._scaler.edit(pipeline)
        return pipeline

    async def _decide(self, pipeline: Pipeline) -> dict[str, Verdict]:
        if not self._scaler:
            self._store = await Store(pipeline.space, None, patience=_PATIENCE).open()
            self._scaler = Scaler(self._store, pipeline)
        try:
            return await self._scaler.decide({name: each.replicas for name, each in self._workloads.items()})
        except TuplegridError:
            await self._disconnect()  # the space may have been deleted; opening it again makes a new one
            raise

    async def _keep(self, pipeline: Pipeline, stage: Stage, verdict: Verdict) -> Finding | None:
        assert self._scaler
        workload, seen = self._workloads[stage.name], self._scaler.stages[stage.name]
        working = {report.replica for report in seen.reports}
        current = [pod for pod in workload.pods if revision_of(pod) == workload.revision]
        idle = [pod for pod in current if pod["metadata"]["name"] not in working]
        proven = self._stages[stage.name].proven if stage.name in self._stages else ""
        proven = workload.revision if len(idle) < len(current) else proven
        # A new revision runs one pod even with no work, so that a bad image shows now and not under load.
        unproven = proven != workload.revision and not pipeline.spec.paused
        before, replicas = (
            workload.replicas,
            None if stage.scale.external else max(verdict.wanted, int(unproven)),
        )
        finding = None
        try:
            await workload.keep(replicas, seen.reports)
            if stage.scale.external and self._figures_are_due:
                await workload.mark_busy_pods(seen.reports)
        except ApiError as error:
            finding = (
                Finding("Starting", str(error)) if error.passing else trouble("DeploymentRefused", str(error))
            )
        if workload.replicas != before and replicas is not None:
            await self._post(
                "Scaled", f"{stage.name}: from {before} to {replicas} replicas, for {seen.depth} entries"
            )
        finding = finding or next(health.troubles(workload.live or {}, idle), None)
        note = finding.message if finding else verdict.note
        self._stages[stage.name] = StageState(
            stage.name, seen.depth, workload.replicas, seen.replicas, seen.dead, note, proven
        )
        if not finding and unproven and workload.replicas:
            finding = Finding("Starting", "waiting for a worker to load the handler")
        return finding and finding._replace(message=f"{stage.name}: {finding.message}")

    @property
    def _figures_are_due(self) -> bool:
        return time.monotonic() > self._status_at + _FIGURES_SECONDS

    async def _report(self, body: Object, finding: Finding) -> None:
        before, generation = self._status, body["metadata"]["generation"]
        stages = [self._stages[name] for name in self._workloads or self._stages if name in self._stages]
        stranded = self._scaler.status.stranded if self._scaler and self._scaler.status else None
        status = Status(
            observed_generation=generation,
            conditions=health.conditions(finding, generation, before.conditions),
            stages=stages,
            depth=sum(stage.depth for stage in stages),
            replicas=sum(stage.replicas for stage in stages),
            dead=sum(stage.dead for stage in stages),
            stranded=before.stranded if stranded is None else sum(stranded.values()),
        )
        if status == before or (status.conditions == before.conditions and not self._figures_are_due):
            return
        await self._api.set_status(body, msgspec.to_builtins(status))
        self._status, self._status_at = status, time.monotonic()
        if [each.reason for each in before.conditions[:1]] != [finding.reason]:
            await self._post(finding.reason, finding.message, warning=finding.stalled)
        if stranded and not before.stranded:
            message = f"no stage takes these kinds any longer, so their entries wait: {', '.join(stranded)}"
            await self._post("EntriesStranded", message, warning=True)

    async def _post(self, reason: str, message: str, *, warning: bool = False) -> None:
        log.info("%s: %s: %s", self.body["metadata"]["name"], reason, message)
        with suppress(ApiError):
            await self._api.post_event(self.body, reason, message, warning=warning)

    async def leave(self) -> None:
        """The Pipeline is gone from this space."""
        if self._scaler:
            with suppress(TuplegridError):
                await self._scaler.unregister_if_empty()
        await self._disconnect()

    async def _disconnect(self) -> None:
        store, self._store, self._scaler = self._store, None, None
        if store:
            await store.close()
