"""Runs a pipeline's replicas as processes on this machine."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tuplegrid_operator.scaler import Scaler
from tuplegrid_space.address import URL_VARIABLE
from tuplegrid_space.errors import Invalid, Unavailable
from tuplegrid_space.keys import new_id
from tuplegrid_space.store import Store
from tuplegrid_worker.pipeline import Pipeline, Stage
from tuplegrid_worker.plan import (
    ASSIGNMENT_VARIABLE,
    CLIENT_VARIABLE,
    FOLDER_VARIABLE,
    REPLICA_VARIABLE,
    assignments,
)
from tuplegrid_worker.tether import Tethered, describe_exit

_TICK_SECONDS = 0.1
_MOST_FAILED_STARTS = 3


def environment_of(stage: Stage) -> dict[str, str]:
    """Variables that come from a Secret or ConfigMap in a cluster are inherited here."""
    return os.environ | {each["name"]: each.get("value", "") for each in stage.env if "valueFrom" not in each}


@dataclass(eq=False)
class _Replica:
    id: str
    child: Tethered
    ended: asyncio.Future[int]
    relay: threading.Thread
    stopping: bool = False
    has_worked: bool = False
    last_words: list[str] = field(default_factory=list)


class LocalGrid:
    def __init__(
        self,
        store: Store,
        url: str,
        pipeline: Pipeline,
        folders: Mapping[str, Path],
        say: Callable[[str], object],
    ):
        from loky import cpu_count  # slow to import, and most commands start no grid

        self.scaler = Scaler(store, pipeline, cpus=cpu_count())
        self._store = store
        self._say = say
        self._replicas: dict[str, list[_Replica]] = {stage.name: [] for stage in pipeline.spec.stages}
        self._failed_starts = dict.fromkeys(self._replicas, 0)
        self._not_before = dict.fromkeys(self._replicas, 0.0)
        self._environments = {
            stage.name: environment_of(stage)
            | {
                URL_VARIABLE: url,
                ASSIGNMENT_VARIABLE: msgspec.json.encode(assignment).decode(),
                FOLDER_VARIABLE: str(folders[stage.name]),
            }
            for stage, assignment in zip(pipeline.spec.stages, assignments(pipeline), strict=True)
        }

    def warm_up(self) -> None:
        """Start a replica of each stage at once, so that the first entry waits for none."""
        for stage in self._replicas:
            self._start(stage)

    async def run(self) -> None:
        """Raises Invalid if a stage's workers cannot start."""
        while True:
            with suppress(Unavailable):
                for stage in self._replicas:
                    await self._bury(stage)
                counts = {stage: len(self._serving(stage)) for stage in self._replicas}
                for stage, verdict in (await self.scaler.decide(counts)).items():
                    self._resize(stage, verdict.wanted)
            await asyncio.sleep(_TICK_SECONDS)

    def _serving(self, stage: str) -> list[_Replica]:
        return [replica for replica in self._replicas[stage] if not replica.stopping]

    def _resize(self, stage: str, wanted: int) -> None:
        busy = {report.replica: report.busy for report in self.scaler.stages[stage].reports}
        serving = sorted(self._serving(stage), key=lambda replica: busy.get(replica.id, -1))
        for replica in serving:
            if replica.id in busy and not replica.has_worked:
                replica.has_worked, self._failed_starts[stage] = True, 0
        for replica in serving[: max(len(serving) - wanted, 0)]:
            self._stop(replica)
        if time.monotonic() >= self._not_before[stage]:
            for _ in range(wanted - len(serving)):
                self._start(stage)

    def _start(self, stage: str) -> None:
        id, last_words = new_id(), [""]
        environment = self._environments[stage] | {CLIENT_VARIABLE: id, REPLICA_VARIABLE: id}
        command = [sys.executable, "-P", "-m", "tuplegrid_worker", stage]
        child = Tethered(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )

        def relay() -> None:
            assert child.process.stdout
            with child.process.stdout as lines:
                for line in lines:
                    last_words[0] = line.rstrip()
                    self._say(f"{stage}: {last_words[0]}")

        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        self._replicas[stage].append(_Replica(id, child, child.ended(), thread, last_words=last_words))

    def _stop(self, replica: _Replica) -> None:
        replica.stopping = True
        replica.child.process.terminate()

    async def _bury(self, stage: str) -> None:
        for replica in [each for each in self._replicas[stage] if each.ended.done()]:
            await self._store.committer.fold(replica.id)  # frees its entries now, and not when its lease ends
            self._replicas[stage].remove(replica)
            status = replica.ended.result()
            if replica.stopping:
                continue
            self._say(f"{stage}: a worker {describe_exit(status)}")
            if status > 0 and not replica.has_worked:
                self._not_before[stage] = time.monotonic() + 0.5
                self._failed_starts[stage] += status != 3  # 3: the server was away
                if self._failed_starts[stage] >= _MOST_FAILED_STARTS:
                    raise Invalid(f"the workers of the stage {stage!r} cannot start: {replica.last_words[0]}")

    def stop(self) -> None:
        """Let workers finish what they are running. Called again, makes them hand it back."""
        for replicas in self._replicas.values():
            for replica in replicas:
                self._stop(replica)

    def kill(self) -> None:
        for replicas in self._replicas.values():
            for replica in replicas:
                replica.child.kill()
                replica.child.wait()

    async def stopped(self) -> None:
        for replicas in self._replicas.values():
            for replica in replicas:
                await asyncio.shield(replica.ended)
                await asyncio.to_thread(replica.relay.join, 1)
