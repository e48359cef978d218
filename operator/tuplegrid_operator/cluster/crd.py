"""The CustomResourceDefinition, derived from the Pipeline model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from tuplegrid_operator.cluster.health import Status
from tuplegrid_space import limits
from tuplegrid_worker.pipeline import GROUP, NAME_PATTERN, VERSION, Spec
from tuplegrid_worker.validation import EXCLUSIVE, NEEDS_WORK, WORK

Schema = dict[str, Any]


def _rule(rule: str, message: str) -> Schema:
    return {"rule": rule, "message": message}


def _given(fields: Iterable[str]) -> str:
    return " + ".join(f"(has(self.{field}) ? 1 : 0)" for field in fields)


_RULES = {
    "Spec": [
        _rule(
            "self.stages.all(s, !has(s.take) || !has(s.take.from)"
            " || s.take.from.all(name, name in self.stages.map(other, other.name)))",
            "take.from names a stage that is not in this pipeline",
        )
    ],
    "Take": [_rule(f"{_given(['kind', 'from'])} <= 1", "take either a kind or from stages; remove one")],
    "Watermarks": [
        _rule("!has(self.low) || self.low <= self.high", "low is above high; lower it, or raise high")
    ],
    "Scale": [_rule("self.min <= self.max", "min is above max; raise max")],
    "Stage": [
        _rule(f"{_given(WORK)} == 1", NEEDS_WORK),
        *(
            _rule(f"{_given(each)} <= 1", f"a stage has at most one of {', '.join(each)}")
            for each in EXCLUSIVE
        ),
        _rule(
            "!has(self.timeout) || self.timeout.matches('[1-9]')",
            "a timeout must be above zero; leave it out to have none",
        ),
        # CEL cannot look inside free-form objects, so other ways of writing this are left to the operator.
        _rule(
            "!has(self.take) || !has(self.take.kind) || !has(self.write)"
            " || (has(self.write.kind) ? self.write.kind != self.take.kind"
            " : !has(self.take.where)) || (has(self.take.where) && !(has(self.write.set)"
            " && dyn(self.write.set) == dyn(self.take.where)))",
            "the stage takes exactly what it writes, so it would never finish",
        ),
    ],
}
_DROPPED = ("title", "additionalProperties")
_ENV_ITEM = {"required": ["name"], "properties": {"name": {"type": "string"}, "value": {"type": "string"}}}


def _structural(model: type) -> Schema:
    """Kubernetes wants no references and no unions, and would prune what it is not told to keep."""
    (root,), models = msgspec.json.schema_components([model], ref_template="{name}")

    def convert(schema: Schema) -> Schema:
        schema = dict(schema)
        schema |= next(each for each in schema.pop("anyOf", [{}]) if each.get("type") != "null")
        name = schema.pop("$ref", None)
        schema = {key: value for key, value in (models.get(name, {}) | schema).items() if key not in _DROPPED}
        if schema.get("default", 0) in (None, [], {}):
            del schema["default"]
        if "enum" in schema:
            schema["type"] = "string"
        if "properties" in schema:
            schema["properties"] = {field: convert(each) for field, each in schema["properties"].items()}
        elif schema["type"] == "object":
            schema["x-kubernetes-preserve-unknown-fields"] = True
        if "items" in schema:
            schema["items"] = convert(schema["items"])
        if name in _RULES:
            schema["x-kubernetes-validations"] = _RULES[name]
        return {key: value for key, value in schema.items() if value != []}

    return convert(root)


def definition() -> Schema:
    """The CRD's `spec`."""
    spec = _structural(Spec)
    stages = spec["properties"]["stages"]
    stages |= {
        "maxItems": limits.STAGES.most,
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["name"],
    }
    stages["items"]["properties"]["env"]["items"] |= _ENV_ITEM
    schema = {
        "type": "object",
        "description": "Stages of plain functions, each run by a Deployment that follows its queue.",
        "required": ["spec"],
        "properties": {
            "metadata": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": 63, "pattern": NAME_PATTERN}},
            },
            "spec": spec,
            "status": _structural(Status),
        },
    }
    ready = '.status.conditions[?(@.type=="Ready")]'
    columns = [
        ("Ready", "string", f"{ready}.status"),
        ("Reason", "string", f"{ready}.reason"),
        ("Depth", "integer", ".status.depth"),
        ("Replicas", "integer", ".status.replicas"),
        ("Dead", "integer", ".status.dead"),
        ("Age", "date", ".metadata.creationTimestamp"),
    ]
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": type, "jsonPath": path} for name, type, path in columns
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": "Pipeline", "plural": "pipelines", "singular": "pipeline", "shortNames": ["tgp"]},
        "versions": [version],
    }
