"""The operator's liveness check, on a virtual clock."""

import asyncio

import pytest

from tuplegrid_operator.cluster import loop
from tuplegrid_operator.cluster.manifests import Settings

PIPELINE = {"metadata": {"uid": "1", "generation": 1}}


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
