"""A Pipeline's status, and the causes of trouble that its pods and Deployments show. All of it is pure."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

from msgspec import Struct

from tuplegrid_operator.cluster.manifests import Object
from tuplegrid_worker.pipeline import doc


class Condition(Struct, rename="camel"):
    type: str
    status: str
    reason: str
    message: str
    last_transition_time: str
    observed_generation: int


class StageState(Struct):
    name: str
    depth: Annotated[int, doc("Entries waiting or running.")]
    replicas: Annotated[int, doc("Replicas asked for.")]
    ready: Annotated[int, doc("Replicas that have loaded the handler and reached the space.")]
    dead: Annotated[int, doc("Dead letters.")]
    note: Annotated[str, doc("What is wrong with the stage, or keeps it from growing.")]
    proven: Annotated[str, doc("The last revision of the stage's pods that was seen to work.")]


class Status(Struct, rename="camel"):
    observed_generation: int = 0
    conditions: Annotated[list[Condition], doc("Ready; and Stalled, when it will not be without help.")] = []
    stages: list[StageState] = []
    depth: int = 0
    replicas: int = 0
    dead: int = 0
    stranded: Annotated[int, doc("Entries in the space that no stage takes any longer. They are kept.")] = 0


class Finding(NamedTuple):
    reason: str
    message: str
    ready: bool = False
    stalled: bool = False


def trouble(reason: str, message: str) -> Finding:
    return Finding(reason, message[:1000], stalled=True)


def conditions(finding: Finding, generation: int, before: list[Condition]) -> list[Condition]:
    def condition(type: str, holds: bool) -> Condition:
        since = [old.last_transition_time for old in before if (old.type, old.status) == (type, str(holds))]
        return Condition(
            type, str(holds), finding.reason, finding.message, [*since, timestamp()][0], generation
        )

    return [condition("Ready", finding.ready), condition("Stalled", finding.stalled)]


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


_ON_ITS_WAY = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def troubles(deployment: Object, pods: list[Object]) -> Iterator[Finding]:
    """`pods` are those of the current revision that are not working."""
    for condition in deployment.get("status", {}).get("conditions", []):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            yield trouble("PodsRefused", condition.get("message", ""))
    for pod in pods:
        name, status = pod["metadata"]["name"], pod.get("status", {})
        for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
            state = container.get("state", {})
            ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
            if (waiting := state.get("waiting")) and waiting.get("reason") not in _ON_ITS_WAY:
                reason = "ImageNotPulled" if "Image" in waiting.get("reason", "") else "ContainerNotStarted"
                yield trouble(reason, waiting.get("message") or waiting.get("reason", ""))
            elif ended and ended["exitCode"]:
                last_words = ended.get("message", "").strip().rpartition("\n")[2]
                yield trouble(
                    "WorkerCrashes",
                    f"{ended.get('reason')}, status {ended['exitCode']}: {last_words}".rstrip(": "),
                )
        for condition in status.get("conditions", []):
            if condition.get("reason") == "Unschedulable":
                yield trouble("Unschedulable", condition.get("message", name))
    for condition in deployment.get("status", {}).get("conditions", []):
        if condition.get("reason") == "ProgressDeadlineExceeded":
            yield trouble("NoProgress", f"{condition.get('message')} `kubectl describe pods` may say why")
