"""Turns plain data into a Pipeline, or says which field is wrong and how to put it right."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tuplegrid_space import limits
from tuplegrid_space.errors import Invalid, TooLarge
from tuplegrid_space.template import parse_where
from tuplegrid_worker.pipeline import Pipeline, Stage, Watermarks, to_seconds
from tuplegrid_worker.plan import assignments, sources, takes_all_of, upstream_of

FieldPath = tuple[str | int, ...]

WORK = ("handler", "chain", "command", "execute", "pipeline")
NEEDS_WORK = "a stage needs either a handler (module:function), a chain, a command, `execute` or a pipeline"
EXCLUSIVE = [
    ("gather", "orderBy", "stateBy"),
    ("gather", "stateBy", "batch"),
    ("gather", "stateBy", "command", "execute"),
]
"""A stage has at most one of each."""
_MAY_BE_NULL = {"timeout", "batch", "rateLimit", "image"}
"""Null there plainly means none. Elsewhere it is a value forgotten, without which results would differ."""
_NESTED_STAGE_FIELDS = {"name", "pipeline", "params", "take", "write", "watermarks", "image", "env"}


class BadSpec(Invalid):
    def __init__(self, path: FieldPath, problem: str) -> None:
        dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
        super().__init__(f"{dotted}: {problem}" if dotted else problem)
        self.path, self.problem = path, problem


def to_pipeline(data: Any) -> Pipeline:
    try:
        pipeline = msgspec.convert(data, Pipeline)
    except msgspec.ValidationError as error:
        raise _explained(str(error)) from None
    for position, stage in enumerate(data["spec"]["stages"]):
        for path in _left_blank(stage):
            fix = "write gather: {}" if path == ("gather",) else "give it one, or leave it out"
            raise BadSpec(("spec", "stages", position, *path), f"with no value this is ignored; {fix}")
    for problem in _problems(pipeline):
        raise problem
    return pipeline


def _left_blank(stage: dict[str, Any]) -> Iterator[FieldPath]:
    yield from ((name,) for name, value in stage.items() if value is None and name not in _MAY_BE_NULL)
    for part in ("take", "write", "gather"):
        yield from ((part, name) for name, value in (stage.get(part) or {}).items() if value is None)


def _explained(message: str) -> BadSpec:
    problem, _, location = message.partition(" - at ")
    path: FieldPath = tuple(name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", location))
    named = re.search(r"(unknown|missing required) field `(.*)`", problem, re.DOTALL)
    if named and named[1] == "unknown":
        known = list(_fields_at(path))
        deeper = [f"{each}.{named[2]}" for each in known if named[2] in _fields_at((*path, each))]
        guess = deeper or difflib.get_close_matches(named[2], known, n=1)
        fix = f"did you mean {guess[0]!r}?" if guess else f"the fields here are {', '.join(known)}"
        return BadSpec((*path, named[2]), f"there is no such field; {fix}")
    if named:
        path, problem = (*path, named[2]), "this field is missing"
    problem = re.sub(r"Expected `str` matching regex .*", "this is not in the right form", problem).replace(
        "`", ""
    )
    field = path[:-1] if path and isinstance(path[-1], int) else path
    fix = _fields_at(field[:-1]).get(str(field[-1]), "") if field else ""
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
    yield from _connector_problems(stages)
    if not any(stage.pipeline for stage in stages):  # or else they are looked for once it is flat
        yield from _flow_problems(pipeline)


def _connector_problems(stages: list[Stage]) -> Iterator[BadSpec]:
    fed_by = sources(stages)
    for position, stage in enumerate(stages):
        path = ("spec", "stages", position)
        for name in fed_by[stage.name]:
            if name not in fed_by:
                known = ", ".join(fed_by)
                yield BadSpec((*path, "take", "from"), f"no stage is named {name!r}; the stages are {known}")
        readers = [reader for reader in stages if stage.name in fed_by[reader.name]]
        if stage.broadcasts and not readers:
            fix = f"give each reader take: {{from: [{stage.name}]}}"
            yield BadSpec((*path, "write", "broadcast"), f"no stage takes from {stage.name!r}; {fix}")
        if (stage.broadcasts or any(reader.take for reader in readers)) and stage.write and stage.write.kind:
            problem = f"{readers[0].name!r} takes from this stage, so its outputs have no kind; remove this"
            yield BadSpec((*path, "write", "kind"), f"{problem}, or take by kind")
        for loner in readers if len(readers) > 1 and not stage.broadcasts else ():
            if (loner.gather or loner.order_by or loner.state_by) and not (loner.take and loner.take.where):
                yield BadSpec(
                    (*path, "write"),
                    f"{loner.name!r} would take all that this stage writes, and leave none for its other readers;"
                    " set write: {broadcast: true}, or give each reader a `where`",
                )


def _flow_problems(pipeline: Pipeline) -> Iterator[BadSpec]:
    planned = assignments(pipeline)
    for position, assignment in enumerate(planned):
        # It travels in one variable, which Linux limits to 128 KiB, and in which each $ may be doubled.
        try:
            limits.STAGE_SIZE.check(len(msgspec.json.encode(assignment)))
        except TooLarge as error:
            yield BadSpec(("spec", "stages", position), f"{error}. Put large params in a file")
        upstream = upstream_of(assignment, planned) if assignment.stage.gather else {}
        for later in planned[position:]:
            if later.stage.gather and later.id in upstream:
                yield BadSpec(
                    ("spec", "stages", position, "gather"),
                    f"there is a cycle through the barrier of {later.stage.name!r}, which would wait for itself"
                    if later is assignment
                    else f"this stage waits for the gather {later.stage.name!r}; list it after that one",
                )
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


def _at_default(stage: Stage) -> set[str]:
    """Kubernetes fills these in, so they may not be the user's."""
    plain = Stage(name=stage.name)
    return {field for field in ("retry", "scale") if getattr(stage, field) == getattr(plain, field)}


def _stage_problems(path: FieldPath, stage: Stage) -> Iterator[BadSpec]:
    yield from _watermark_problems((*path, "watermarks"), stage.watermarks)
    given = msgspec.to_builtins(stage).keys()
    if len(given & WORK) != 1:
        yield BadSpec((*path, "handler"), NEEDS_WORK)
    for fields in EXCLUSIVE:
        if len(both := [field for field in fields if field in given]) > 1:
            yield BadSpec((*path, both[1]), f"a stage cannot have both {both[0]} and {both[1]}; remove one")
    if stage.pipeline and (extra := given - _NESTED_STAGE_FIELDS - _at_default(stage)):
        yield BadSpec(
            (*path, min(extra)), "a stage that is a Pipeline cannot set this; set it in that Pipeline"
        )
    if stage.take and stage.take.kind and stage.take.from_:
        yield BadSpec((*path, "take", "from"), "take either a kind or from stages; remove one")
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
