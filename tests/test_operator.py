"""The operator without a cluster: its liveness check, its picture, and its Deployments."""

import asyncio

import pytest

from support import document
from tuplegrid_operator.cluster import loop
from tuplegrid_operator.cluster.api import Picture
from tuplegrid_operator.cluster.manifests import PIPELINE_LABEL, Settings, deployment
from tuplegrid_space.tasks import first_of
from tuplegrid_worker.plan import assignments
from tuplegrid_worker.validation import to_pipeline

PIPELINE = {"metadata": {"uid": "1", "generation": 1, "namespace": "here", "name": "p"}}


class Api:
    async def list_deployments(self, _):
        return []

    list_pods = list_deployments

    async def list_pipelines(self, _):
        return [PIPELINE]


class Clock:
    now = 0

    def monotonic(self):
        return self.now


@pytest.mark.parametrize("stalled", [None, "watch", "scaling loop"])
async def test_it_fails_when_the_watch_or_the_loop_has_stalled(monkeypatch, stalled):
    async def step(_):
        if stalled == "scaling loop":
            await asyncio.Future()

    monkeypatch.setattr(loop, "time", clock := Clock())
    monkeypatch.setattr(loop, "_TICK_SECONDS", 0)
    monkeypatch.setattr(loop, "_AUDIT_SECONDS", 0)
    monkeypatch.setattr(loop.Reconciler, "step", step)
    operator = loop.Operator(Settings("here", ["here"], "image", "secret"), Api())
    if stalled != "watch":
        operator.saw_pipeline(PIPELINE, deleted=False)
    duties = asyncio.gather(operator.run(), operator.audit())
    for clock.now in range(200):
        await asyncio.sleep(0)
    duties.cancel()
    await asyncio.wait([duties])
    if stalled:
        with pytest.raises(TimeoutError, match=stalled):
            operator.check_alive()
    else:
        assert operator.check_alive() is None


async def test_what_vanished_between_two_watches_is_forgotten():
    def named(name, namespace="here"):
        return {
            "metadata": {"name": name, "uid": name, "namespace": namespace, "labels": {PIPELINE_LABEL: "p"}}
        }

    class Listing:
        async def list_deployments(self, _):
            picture.saw_deployment(named("new"))
            return [named("kept")]

        async def list_pods(self, _):
            return [named("kept")]

    picture = Picture()
    for each in (named("kept"), named("gone"), named("other", "elsewhere")):
        picture.saw_deployment(each)
        picture.saw_pod(each)
    await picture.forget_vanished(Listing(), "here")
    assert {name for _, name in picture.deployments} == {"kept", "new", "other"}
    assert [pod["metadata"]["name"] for pod in picture.pods("here", "p", "")] == ["kept"]


async def test_a_pipeline_that_was_deleted_between_two_watches_is_left(monkeypatch):
    left = asyncio.Event()

    async def leave(reconciler):
        assert reconciler.body is gone
        left.set()

    monkeypatch.setattr(loop, "_AUDIT_SECONDS", 0)
    monkeypatch.setattr(loop.Reconciler, "step", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(loop.Reconciler, "leave", leave)
    operator = loop.Operator(Settings("here", ["here"], "image", "secret"), Api())
    gone = {"metadata": PIPELINE["metadata"] | {"uid": "2", "name": "gone"}}
    for body in (PIPELINE, gone):
        operator.saw_pipeline(body, deleted=False)
    await first_of(operator.run(), operator.audit(), left.wait())
    assert (operator._find("here", "p"), operator._find("here", "gone")) == (PIPELINE, None)


def test_an_evicted_pod_no_longer_counts():
    picture, meta = Picture(), {"name": "pod", "namespace": "here", "labels": {PIPELINE_LABEL: "p"}}
    for phase, count in [("Running", 1), ("Failed", 0)]:
        picture.saw_pod({"metadata": meta, "status": {"phase": phase}})
        assert len(picture.pods("here", "p", "")) == count


def test_a_stages_own_settings_win_over_the_charts():
    def limited(memory, value):
        return {"resources": {"limits": {"memory": memory}}, "env": [{"name": "A", "value": value}]}

    chart = {"spec": {"containers": [{"name": "worker", **limited("256Mi", "chart")}]}}
    pipeline = to_pipeline(document([{"handler": "same", **limited("8Gi", "stage")}, {"handler": "same"}]))
    own, plain = (
        deployment(Settings("here", [], "image", "secret", [chart]), pipeline, "uid", *each)
        for each in zip(pipeline.spec.stages, assignments(pipeline), strict=True)
    )
    for wanted, memory, value in [(own, "8Gi", "stage"), (plain, "256Mi", "chart")]:
        (worker,) = wanted["spec"]["template"]["spec"]["containers"]
        assert (worker["resources"]["limits"]["memory"], worker["env"][0]["value"]) == (memory, value)
