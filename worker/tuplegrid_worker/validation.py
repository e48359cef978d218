"""Turns plain data into a Pipeline, or says which field is wrong and how to put it right."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tuplegrid_space import limits
from tuplegrid_space.errors import Invalid
from tuplegrid_space.template import parse_where
from tuplegrid_worker.pipeline import Pipeline, Stage, Watermarks, to_seconds
from tuplegrid_worker.plan import assignments, takes_all_of

FieldPath = tuple[str | int, ...]


class BadSpec(Invalid):
    def __init__(self, path: FieldPath, problem: str) -> None:
        dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
        super().__init__(f"{dotted}: {problem}" if dotted else problem)
        self.path = path


def to_pipeline(data: Any) -> Pipeline:
    try:
        pipeline = msgspec.convert(data, Pipeline)
    except msgspec.ValidationError as error:
        raise _explained(str(error)) from None
    for problem in _problems(pipeline):
        raise problem
    return pipeline


def _explained(message: str) -> BadSpec:
    problem, _, location = message.partition(" - at ")
    path: FieldPath = tuple(name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", location))
    named = re.search(r"(unknown|missing required) field `(.*)`", problem, re.DOTALL)
    if named and named[1] == "unknown":
        known = list(_fields_at(path))
        guess = difflib.get_close_matches(named[2], known, n=1)
        fix = f"did you mean {guess[0]!r}?" if guess else f"the fields here are {', '.join(known)}"
        return BadSpec((*path, named[2]), f"there is no such field; {fix}")
    if named:
        path, problem = (*path, named[2]), "this field is missing"
    problem = re.sub(r"Expected `str` matching regex .*", "this is not in the right form", problem).replace(
        "`", ""
    )
    fix = _fields_at(path[:-1]).get(path[-1], "") if path and isinstance(path[-1], str) else ""
    return BadSpec(path, f"{problem[0].lower()}{problem[1:]}. {fix}".strip())


def _fields_at(path: FieldPath) -> dict[str, str]:
    """The names and descriptions of the fields that the model has there."""
    (schema,), models = msgspec.json.schema_components([Pipeline], ref_template="{name}")

    def resolved(schema: dict[str, Any]) -> dict[str, Any]:
        schema = next((each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"), {})
        return dict(models.get(schema.get("$ref", ""), schema))

    for part in path:
        within = resolved(schema)
        schema = (
            within.get("items", {}) if isinstance(part, int) else within.get("properties", {}).get(part, {})
        )
    return {
        name: each.get("description", "") for name, each in resolved(schema).get("properties", {}).items()
    }


def _problems(pipeline: Pipeline) -> Iterator[BadSpec]:
    stages = pipeline.spec.stages
    if len(stages) > limits.STAGES.most:
        yield BadSpec(
            ("spec", "stages"), f"there are {len(stages)} stages; the limit is {limits.STAGES.most}"
        )
    yield from _watermark_problems(("spec", "watermarks"), pipeline.spec.watermarks)
    for position, stage in enumerate(stages):
        if stage.name in (earlier.name for earlier in stages[:position]):
            yield BadSpec(
                ("spec", "stages", position, "name"), f"two stages are named {stage.name!r}; rename one"
            )
        yield from _stage_problems(("spec", "stages", position), stage)
    for position, assignment in enumerate(assignments(pipeline)):
        if takes_all_of(assignment.queue, assignment.outlet):
            yield BadSpec(
                ("spec", "stages", position, "write"),
                f"the stage {assignment.stage.name!r} takes exactly what it writes, so it would never finish;"
                " write another kind, or set a field to a value that its `take` does not match",
            )


def _watermark_problems(path: FieldPath, watermarks: Watermarks | None) -> Iterator[BadSpec]:
    if watermarks and watermarks.resume_at > watermarks.high:
        yield BadSpec(
            (*path, "low"),
            f"low ({watermarks.low}) is above high ({watermarks.high}); lower it, or raise high",
        )


def _stage_problems(path: FieldPath, stage: Stage) -> Iterator[BadSpec]:
    yield from _watermark_problems((*path, "watermarks"), stage.watermarks)
    if [stage.handler, stage.command, stage.execute].count(None) != 2:
        yield BadSpec(
            (*path, "handler"), "a stage needs either a handler (module:function), a command or `execute`"
        )
    if stage.scale.min > stage.scale.max:
        yield BadSpec(
            (*path, "scale", "min"), f"min ({stage.scale.min}) is above max ({stage.scale.max}); raise max"
        )
    if stage.timeout and not to_seconds(stage.timeout):
        yield BadSpec((*path, "timeout"), "a timeout must be above zero; leave it out to have none")
    for position, variable in enumerate(stage.env):
        if not isinstance(variable.get("name"), str) or not isinstance(variable.get("value", ""), str):
            yield BadSpec(
                (*path, "env", position), 'write it as {name: NAME, value: "text"}, with numbers in quotes'
            )
    try:
        parse_where(stage.take.where if stage.take else {})
    except Invalid as error:
        yield BadSpec((*path, "take", "where"), str(error))
