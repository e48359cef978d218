"""The OpenAPI description, derived from the operations."""

from __future__ import annotations

from functools import cache
from importlib.metadata import version
from typing import Any, get_args

import msgspec

from tuplegrid_space.keys import SPACE_NAME
from tuplegrid_space.service import api
from tuplegrid_space.service.http import STATUSES


class Problem(msgspec.Struct):
    error: str


@cache
def describe() -> dict[str, Any]:
    components: dict[str, Any] = {}

    def content(model: Any, media: str = "application/json") -> dict[str, Any]:
        (schema,), named = msgspec.json.schema_components([model], ref_template="#/components/schemas/{name}")
        components.update(named)
        return {"content": {media: {"schema": schema}}}

    def responses(answer: dict[str, Any]) -> dict[str, Any]:
        failures = {
            str(status): {"description": meaning, **content(Problem)} for status, meaning in STATUSES.values()
        }
        return {"200": {"description": "Done.", **answer}, **failures}

    space = {
        "name": "space",
        "in": "path",
        "required": True,
        "schema": {"type": "string", "pattern": SPACE_NAME},
    }
    paths = {
        "/v1/spaces": {
            "get": {"summary": "The names of the spaces.", "responses": responses(content(list[str]))}
        }
    }
    for operation in api.OPERATIONS:
        streams = operation.function is api.events
        answer = (
            content(get_args(operation.answer)[0], "text/event-stream")
            if streams
            else content(operation.answer)
        )
        described: dict[str, Any] = {
            "operationId": operation.function.__name__,
            "summary": operation.function.__doc__,
            "parameters": [space],
            "responses": responses(answer),
        }
        if operation.body:
            described["requestBody"] = {"required": True, **content(operation.body)}
        paths[operation.path] = {operation.method: described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tuplegrid", "version": version("tuplegrid")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
