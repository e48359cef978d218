"""The operator's calls to the API server, and its picture of the cluster, which watches keep current."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import urllib3
from kubernetes import client, config

from tuplegrid_operator.cluster.health import timestamp
from tuplegrid_operator.cluster.manifests import PIPELINE_LABEL, STAGE_LABEL, Object
from tuplegrid_space.errors import TuplegridError
from tuplegrid_worker.pipeline import GROUP, VERSION

_CONNECTIONS = 16
_ENDED = ("Failed", "Succeeded")
_MERGE = "application/merge-patch+json"


class ApiError(TuplegridError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def passing(self) -> bool:
        """Our picture was out of date, or the server is busy."""
        return self.status in (0, 404, 409, 429) or self.status >= 500


class Api:
    def __init__(self) -> None:
        config.load_config()  # type: ignore[no-untyped-call]
        configuration = client.Configuration.get_default_copy()
        configuration.connection_pool_maxsize = _CONNECTIONS
        connection = client.ApiClient(configuration)
        self._objects, self._core = client.CustomObjectsApi(connection), client.CoreV1Api(connection)
        self._threads = ThreadPoolExecutor(_CONNECTIONS)

    async def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        call = partial(method, *arguments, _request_timeout=10, **options)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except client.ApiException as error:
            body = error.body or ""
            raise ApiError(
                error.status or 0, json.loads(body)["message"] if body.startswith("{") else body
            ) from None
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, str(error)) from None

    async def _deployments(
        self, method: Callable[..., Any], namespace: str, *arguments: Any, **options: Any
    ) -> Object:
        # As plain JSON, like everything that the watches give.
        return dict(await self._call(method, "apps", "v1", namespace, "deployments", *arguments, **options))

    async def list_deployments(self, namespace: str) -> list[Object]:
        return list(
            (await self._deployments(self._objects.list_namespaced_custom_object, namespace))["items"]
        )

    async def create_deployment(self, namespace: str, body: Object) -> Object:
        create = self._objects.create_namespaced_custom_object
        return await self._deployments(create, namespace, body, field_validation="Strict")

    async def replace_deployment(self, namespace: str, body: Object) -> Object:
        replace = self._objects.replace_namespaced_custom_object
        return await self._deployments(
            replace, namespace, body["metadata"]["name"], body, field_validation="Strict"
        )

    async def delete_deployment(self, namespace: str, name: str, uid: str) -> None:
        options = client.V1DeleteOptions(preconditions=client.V1Preconditions(uid=uid))
        await self._deployments(self._objects.delete_namespaced_custom_object, namespace, name, body=options)

    async def list_pods(self, namespace: str) -> list[Object]:
        def fetch(**options: Any) -> Any:  # as plain JSON: the client's models are slow, and can refuse a pod
            return self._core.list_namespaced_pod(namespace, _preload_content=False, **options).json()

        return list((await self._call(fetch, label_selector=PIPELINE_LABEL))["items"])

    async def annotate_pod(self, namespace: str, name: str, annotations: dict[str, str]) -> None:
        patch = {"metadata": {"annotations": annotations}}
        await self._call(self._core.patch_namespaced_pod, name, namespace, patch, _content_type=_MERGE)

    async def list_pipelines(self, namespace: str) -> list[Object]:
        listed = await self._call(
            self._objects.list_namespaced_custom_object, GROUP, VERSION, namespace, "pipelines"
        )
        return list(listed["items"])

    async def set_status(self, pipeline: Object, status: Object) -> None:
        meta, patch = pipeline["metadata"], self._objects.patch_namespaced_custom_object_status
        body = {"metadata": {"uid": meta["uid"]}, "status": status}
        await self._call(
            patch, GROUP, VERSION, meta["namespace"], "pipelines", meta["name"], body, _content_type=_MERGE
        )

    async def post_event(self, pipeline: Object, reason: str, message: str, *, warning: bool = False) -> None:
        meta, now = pipeline["metadata"], timestamp()
        about = {
            "apiVersion": pipeline["apiVersion"],
            "kind": "Pipeline",
            **{k: meta[k] for k in ("name", "namespace", "uid")},
        }
        event = {
            "metadata": {"generateName": f"{meta['name']}-"},
            "involvedObject": about,
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": "tuplegrid"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self._call(self._core.create_namespaced_event, meta["namespace"], event)


class Picture:
    def __init__(self) -> None:
        self.deployments: dict[tuple[str, str], Object] = {}
        """By namespace and name, whoever owns them."""
        self.owned: dict[str, dict[str, Object]] = defaultdict(dict)
        """The same ones, by their Pipeline's uid and their name."""
        self._pods: dict[tuple[str, str, str], dict[str, Object]] = defaultdict(dict)

    def saw_deployment(self, body: Object, *, deleted: bool = False) -> None:
        meta = body["metadata"]
        if known := self.deployments.get(key := (meta["namespace"], meta["name"])):
            same = known["metadata"]["uid"] == meta["uid"]
            if (deleted and not same) or (
                not deleted and same and meta["generation"] < known["metadata"]["generation"]
            ):
                return  # the watch is behind our own writes
            _discard(self.owned, owner_of(known), meta["name"])
            del self.deployments[key]
        if not deleted:
            self.deployments[key] = self.owned[owner_of(body)][meta["name"]] = body

    def saw_pod(self, body: Object, *, deleted: bool = False) -> None:
        meta = body["metadata"]
        key = (meta["namespace"], meta["labels"][PIPELINE_LABEL], meta["labels"].get(STAGE_LABEL, ""))
        self._pods[key][meta["name"]] = {
            "metadata": meta | {"managedFields": None},
            "status": body.get("status", {}),
        }
        # An evicted pod stays, ended, for as long as the cluster has few of them.
        if deleted or meta.get("deletionTimestamp") or body.get("status", {}).get("phase") in _ENDED:
            _discard(self._pods, key, meta["name"])

    def pods(self, namespace: str, pipeline: str, stage: str) -> list[Object]:
        """Except those that are terminating, or have ended."""
        return list(self._pods.get((namespace, pipeline, stage), {}).values())

    async def forget_vanished(self, api: Api, namespace: str) -> None:
        """When a watch has to start afresh, kopf says nothing of what was deleted in the gap."""
        deployments = list(self.deployments.values())
        pods = [pod for named in self._pods.values() for pod in named.values()]
        listed = [*await api.list_deployments(namespace), *await api.list_pods(namespace)]
        present = {each["metadata"]["uid"] for each in listed}
        for known, saw in ((deployments, self.saw_deployment), (pods, self.saw_pod)):
            for each in known:
                if each["metadata"]["namespace"] == namespace and each["metadata"]["uid"] not in present:
                    saw(each, deleted=True)


def owner_of(deployment: Object) -> str:
    owners = deployment["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner["apiVersion"].startswith(f"{GROUP}/")), "")


def _discard(index: dict[Any, dict[str, Object]], key: object, name: str) -> None:
    index[key].pop(name, None)
    if not index[key]:
        del index[key]
