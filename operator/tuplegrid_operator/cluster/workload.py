"""Keeps one stage's Deployment as it should be."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from tuplegrid_operator.cluster.api import Api, ApiError, Picture, owner_of
from tuplegrid_operator.cluster.manifests import STAGE_LABEL, Object, merged, names_for, revision_of
from tuplegrid_space.census import Report

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


def stage_of(deployment: Object) -> str:
    """By its selector, which nobody can edit."""
    return str(deployment["spec"]["selector"].get("matchLabels", {}).get(STAGE_LABEL, ""))


class Workload:
    def __init__(self, api: Api, picture: Picture, pipeline: Object, wanted: Object) -> None:
        self.stage = stage_of(wanted)
        self.revision = revision_of(wanted["spec"]["template"])
        self._api = api
        self._picture = picture
        self._namespace, self._pipeline, self._uid = (
            pipeline["metadata"][key] for key in ("namespace", "name", "uid")
        )
        self._wanted = wanted
        self._as_written: Object | None = None
        """Its spec as the server completed it with defaults, apart from the replicas."""

    @property
    def live(self) -> Object | None:
        return next(
            (
                each
                for each in self._picture.owned.get(self._uid, {}).values()
                if stage_of(each) == self.stage
            ),
            None,
        )

    @property
    def replicas(self) -> int:
        return int(live["spec"]["replicas"]) if (live := self.live) else 0

    @property
    def pods(self) -> list[Object]:
        return self._picture.pods(self._namespace, self._pipeline, self.stage)

    async def keep(self, replicas: int | None, reports: Sequence[Report]) -> None:
        """With None, the number of replicas is left as it is."""
        if not (live := self.live):
            await self._create(1 if replicas is None else replicas)
            return
        labelled = self._wanted["metadata"]["labels"].items() <= live["metadata"].get("labels", {}).items()
        intact = labelled and live["spec"] | {"replicas": None} == self._as_written
        if live["metadata"].get("deletionTimestamp") or (intact and replicas in (None, self.replicas)):
            return
        if not intact or (replicas or 0) < self.replicas:
            await self.mark_busy_pods(reports)
        kept = {
            key: live["metadata"].get(key) for key in ("name", "uid", "labels", "annotations", "finalizers")
        }
        restarted = live["spec"]["template"]["metadata"].get("annotations", {}).get(_RESTARTED_AT)
        body = merged(
            self._wanted,
            {
                # Conditional only where another controller may have just set the replicas.
                "metadata": merged(kept, self._wanted["metadata"])
                | {"resourceVersion": live["metadata"]["resourceVersion"] if replicas is None else None},
                "spec": {
                    "replicas": self.replicas if replicas is None else replicas,
                    "template": {"metadata": {"annotations": {_RESTARTED_AT: restarted}}},
                },
            },
        )
        self._written(await self._api.replace_deployment(self._namespace, body))

    async def _create(self, replicas: int) -> None:
        names = names_for(self._pipeline, self.stage)
        for name in names:
            if not (taken := self._picture.deployments.get((self._namespace, name))):
                body = merged(self._wanted, {"metadata": {"name": name}, "spec": {"replicas": replicas}})
                self._written(await self._api.create_deployment(self._namespace, body))
                return
            if owner_of(taken) and taken["spec"]["selector"] == self._wanted["spec"]["selector"]:
                raise ApiError(409, f"waiting for the Deployment {name} of an earlier Pipeline to go")
        raise ApiError(
            422, f"the Deployment {' and '.join(names)} belongs to something else; rename the stage"
        )

    def _written(self, deployment: Object) -> None:
        self._as_written = deployment["spec"] | {"replicas": None}
        self._picture.saw_deployment(deployment)

    async def mark_busy_pods(self, reports: Sequence[Report]) -> None:
        """Kubernetes removes the cheapest pods first: those that have not started, and then the idle."""
        costs = {report.replica: 100 if report.busy else 1 for report in reports}
        changes = [
            self._api.annotate_pod(self._namespace, meta["name"], {_DELETION_COST: cost})
            for meta in (pod["metadata"] for pod in self.pods)
            if (cost := str(costs.get(meta["name"], 0)))
            != meta.get("annotations", {}).get(_DELETION_COST, "0")
        ]
        await asyncio.gather(*changes, return_exceptions=True)  # a pod that goes all the same drains
