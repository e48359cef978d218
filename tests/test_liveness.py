"""The operator's liveness check, on a virtual clock."""

import asyncio

import pytest

from tuplegrid_operator.cluster import loop
from tuplegrid_operator.cluster.api import Picture
from tuplegrid_operator.cluster.manifests import PIPELINE_LABEL, Settings

PIPELINE = {"metadata": {"uid": "1", "generation": 1, "namespace": "here", "name": "p"}}


class Api:
    async def list_deployments(self, _):
        return []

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
