"""The Deployment that a stage should have. All of it is pure."""

from __future__ import annotations

from functools import reduce
from typing import Any

import msgspec

from tuplegrid_space.address import URL_VARIABLE
from tuplegrid_space.keys import digest
from tuplegrid_worker.pipeline import GROUP, VERSION, Pipeline, Stage
from tuplegrid_worker.plan import ASSIGNMENT_VARIABLE, GRACE_VARIABLE, REPLICA_VARIABLE, Assignment

Object = dict[str, Any]

PIPELINE_LABEL, STAGE_LABEL = f"{GROUP}/pipeline", f"{GROUP}/stage"
REVISION = f"{GROUP}/revision"
_GRACE_SECONDS = 3600
"""A worker exits as soon as it is idle, so a long grace period delays nothing but what is running."""


class Settings(msgspec.Struct, rename="camel"):
    """What the chart tells the operator."""

    namespace: str
    watched: list[str]
    image: str
    client_secret: str
    pod_templates: list[Object] = []
    """Merged in turn under every stage's own."""


def names_for(pipeline: str, stage: str) -> list[str]:
    """In order of preference. The last is for when the plain name is too long, or belongs to something else."""
    plain = f"{pipeline}-{stage}"
    unique = f"{plain[:54].rstrip('-')}-{digest([pipeline, stage], size=4)}"
    return [plain, unique] if len(plain) <= 63 else [unique]


def merged(base: Any, overlay: Any) -> Any:
    """As kubectl patches a pod: objects by key, lists of named things by name, and null removes."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        both = base | {key: merged(base.get(key), value) for key, value in overlay.items()}
        return {key: value for key, value in both.items() if value is not None}
    if _is_named(base) and _is_named(overlay):
        by_name = [
            {(item["name"], item.get("mountPath")): item for item in items} for items in (base, overlay)
        ]
        return list(merged(*by_name).values())
    return overlay


def _is_named(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) and "name" in item for item in items)


def deployment(
    settings: Settings, pipeline: Pipeline, uid: str, stage: Stage, assignment: Assignment
) -> Object:
    """Without its name and its replicas."""
    selector = {PIPELINE_LABEL: pipeline.name, STAGE_LABEL: stage.name}
    labels = selector | {"app.kubernetes.io/name": "tuplegrid", "app.kubernetes.io/component": "worker"}
    template = _pod_template(settings, pipeline, stage, assignment)
    template = merged(
        template, {"metadata": {"labels": labels, "annotations": {REVISION: digest(template, size=5)}}}
    )
    owner = {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": "Pipeline",
        "name": pipeline.name,
        "uid": uid,
        "controller": True,
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"labels": labels, "ownerReferences": [owner]},
        "spec": {
            "selector": {"matchLabels": selector},
            "template": template,
            # A new image whose handler does not import is seen to crash before it replaces a working one.
            "minReadySeconds": 5,
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "50%", "maxUnavailable": 0}},
            "revisionHistoryLimit": 2,
        },
    }


def _pod_template(settings: Settings, pipeline: Pipeline, stage: Stage, assignment: Assignment) -> Object:
    worker = {
        "name": "worker",
        "image": settings.image,
        "command": ["python", "-P", "-m", "tuplegrid_worker"],
        "resources": {} if stage.resources else {"requests": {"cpu": "50m", "memory": "64Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [worker],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # As process 1, a worker that was still starting would ignore SIGTERM, and run on for the grace period.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    own = {
        "image": stage.image or pipeline.spec.image,
        "env": stage.env,
        "envFrom": stage.env_from,
        "resources": stage.resources,
    }
    layers = [*settings.pod_templates, _of_worker({k: v for k, v in own.items() if v}), stage.pod_template]
    template: Object = reduce(merged, layers, {"spec": pod})
    env = [
        {"name": URL_VARIABLE, "valueFrom": {"secretKeyRef": {"name": settings.client_secret, "key": "url"}}},
        {"name": REPLICA_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": GRACE_VARIABLE, "value": str(template["spec"].get("terminationGracePeriodSeconds", 30))},
        # The kubelet would expand $(NAME) in a user's params.
        {"name": ASSIGNMENT_VARIABLE, "value": msgspec.json.encode(assignment).decode().replace("$", "$$")},
    ]
    return dict(merged(template, _of_worker({"env": env})))


def _of_worker(fields: Object) -> Object:
    return {"spec": {"containers": [{"name": "worker", **fields}]}}


def revision_of(pod_or_template: Object) -> str:
    return str(pod_or_template["metadata"].get("annotations", {}).get(REVISION, ""))
