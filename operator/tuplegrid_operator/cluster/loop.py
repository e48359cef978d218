"""The one loop that steps every Pipeline, and the check that it and the watch are alive."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from tuplegrid_operator.cluster.api import Api, ApiError, Picture
from tuplegrid_operator.cluster.manifests import Object, Settings
from tuplegrid_operator.cluster.reconciler import Reconciler
from tuplegrid_space.tasks import wait_for

log = logging.getLogger("tuplegrid")

_TICK_SECONDS = 0.5
_STALLED_SECONDS = 120.0
_AUDIT_SECONDS = 30.0


class Operator:
    def __init__(self, settings: Settings, api: Api) -> None:
        self.picture = Picture()
        self._settings = settings
        self._api = api
        self._reconcilers: dict[str, Reconciler] = {}
        self._uids: dict[tuple[str, str], str] = {}
        self._gone: list[tuple[str, Reconciler]] = []
        self._steps: dict[str, tuple[asyncio.Task[None], float]] = {}
        self._edited = asyncio.Event()
        self._ticked_at = self._watched_at = time.monotonic()

    def saw_pipeline(self, body: Object, *, deleted: bool) -> None:
        uid = body["metadata"]["uid"]
        known, name = self._reconcilers.get(uid), (body["metadata"]["namespace"], body["metadata"]["name"])
        if deleted or body["metadata"].get("deletionTimestamp"):
            self._gone += [(uid, self._reconcilers.pop(uid))] if known else []
            if self._uids.get(name) == uid:
                del self._uids[name]
        elif not known or known.body["metadata"]["generation"] != body["metadata"]["generation"]:
            self._reconcilers[uid] = known or Reconciler(
                self._settings, self._api, self.picture, body, self._find
            )
            self._reconcilers[uid].body, self._uids[name] = body, uid
            self._edited.set()

    def _find(self, namespace: str, name: str) -> Object | None:
        uid = self._uids.get((namespace, name))
        return self._reconcilers[uid].body if uid else None

    async def run(self) -> None:
        """Each Pipeline's step is a task of its own, so a slow or broken one delays no other."""
        for namespace in self._settings.watched:  # or a restart would take every stage for one at zero
            for each in await self._api.list_deployments(namespace):
                self.picture.saw_deployment(each)
        while True:
            self._edited.clear()
            self._ticked_at = time.monotonic()
            for uid, (task, _) in list(self._steps.items()):
                if task.done() and (error := self._steps.pop(uid)[0].exception()):
                    log.error("a Pipeline's step failed", exc_info=error)
            for uid, reconciler in [*self._reconcilers.items(), *self._gone]:
                if uid not in self._steps:
                    step = reconciler.step() if uid in self._reconcilers else reconciler.leave()
                    self._steps[uid] = (asyncio.create_task(step), self._ticked_at)
                    self._gone = [gone for gone in self._gone if gone[0] != uid]
            await asyncio.sleep(_TICK_SECONDS / 5)
            await wait_for(self._edited, _TICK_SECONDS * 4 / 5)

    async def audit(self) -> None:
        """A watch that stalls or starts afresh makes no sound, so compare what it has told us with what is there."""
        while True:
            await asyncio.sleep(_AUDIT_SECONDS)
            with suppress(ApiError):
                if not all([await self._is_current(namespace) for namespace in self._settings.watched]):
                    continue
            self._watched_at = time.monotonic()

    async def _is_current(self, namespace: str) -> bool:
        known = [r.body for r in self._reconcilers.values() if r.body["metadata"]["namespace"] == namespace]
        listed = _generations(await self._api.list_pipelines(namespace))
        for body in known:
            if body["metadata"]["uid"] not in listed:
                self.saw_pipeline(body, deleted=True)
        await self.picture.forget_vanished(self._api, namespace)
        return listed.items() <= _generations(known).items()

    def check_alive(self) -> None:
        oldest_step = min((since for _, since in self._steps.values()), default=self._ticked_at)
        for what, since in [("scaling loop", min(self._ticked_at, oldest_step)), ("watch", self._watched_at)]:
            if time.monotonic() - since > _STALLED_SECONDS:
                raise TimeoutError(f"the {what} has stalled")


def _generations(pipelines: list[Object]) -> dict[str, int]:
    metas = (each["metadata"] for each in pipelines)
    return {meta["uid"]: meta["generation"] for meta in metas if "deletionTimestamp" not in meta}
