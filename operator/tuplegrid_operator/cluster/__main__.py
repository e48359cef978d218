"""The operator's process: kopf keeps the picture current, and one loop steps every Pipeline.

Only kopf's raw events are used. Its other handlers add a finalizer, which would make deletion hang
once the operator is gone; owner references do the cleaning up.
"""

from __future__ import annotations

import logging
import os
from http import HTTPStatus
from typing import Any

import kopf
import msgspec
import uvloop

from tuplegrid_operator.cluster.api import Api, ApiError
from tuplegrid_operator.cluster.loop import Operator
from tuplegrid_operator.cluster.manifests import PIPELINE_LABEL, Settings
from tuplegrid_space.tasks import first_of
from tuplegrid_worker.pipeline import GROUP, VERSION

log = logging.getLogger("tuplegrid")


def handlers(operator: Operator) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments) or kopf.login_with_kubeconfig(**arguments)

    @kopf.on.event(GROUP, VERSION, "pipelines", registry=registry)
    async def pipeline(event: Any, **_: Any) -> None:
        operator.saw_pipeline(event["object"], deleted=event["type"] == "DELETED")

    @kopf.on.event("apps", "v1", "deployments", registry=registry)
    async def deployment(event: Any, **_: Any) -> None:
        operator.picture.saw_deployment(event["object"], deleted=event["type"] == "DELETED")

    @kopf.on.event("v1", "pods", labels={PIPELINE_LABEL: kopf.PRESENT}, registry=registry)
    async def pod(event: Any, **_: Any) -> None:
        operator.picture.saw_pod(event["object"], deleted=event["type"] == "DELETED")

    @kopf.on.probe(errors=kopf.ErrorsMode.PERMANENT, registry=registry)
    async def alive(**_: Any) -> None:
        operator.check_alive()

    return registry


async def _may_watch(api: Api, namespace: str) -> bool:
    """A deleted namespace takes the operator's Role with it, and kopf would end at its refusal."""
    try:
        await api.list_pipelines(namespace)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        log.error("not watching the namespace %s until the next start: %s", namespace, error)
        return False
    return True


async def serve(settings: Settings) -> None:
    api = Api()
    settings.watched = [
        name for name in settings.watched if name == settings.namespace or await _may_watch(api, name)
    ]
    operator, options = Operator(settings, api), kopf.OperatorSettings()
    options.scanning.disabled = True  # it would need rights across the cluster
    options.posting.enabled = False
    watching = kopf.operator(
        registry=handlers(operator),
        settings=options,
        standalone=True,
        namespaces=settings.watched,
        liveness_endpoint=os.environ.get("TUPLEGRID_LIVENESS"),
    )
    await first_of(watching, operator.run(), operator.audit())


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    uvloop.run(serve(msgspec.json.decode(os.environ["TUPLEGRID_OPERATOR"], type=Settings)))
