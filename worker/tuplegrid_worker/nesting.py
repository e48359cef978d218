"""Replaces each stage that is a Pipeline by that Pipeline's stages, so that nothing else knows of nesting."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tuplegrid_space import limits
from tuplegrid_space.errors import Invalid
from tuplegrid_worker.pipeline import Nested, Pipeline, Stage, Take, Write
from tuplegrid_worker.plan import sources
from tuplegrid_worker.validation import BadSpec, to_pipeline

Find = Callable[[Nested, Pipeline], Pipeline]
"""Gives the Pipeline that a stage of another one names, or raises Invalid."""


class Origin(NamedTuple):
    position: int
    """Of the outermost stage that it is, or is part of."""
    home: Pipeline
    """In which it is written."""


class Flat(NamedTuple):
    pipeline: Pipeline
    origins: list[Origin]


def flatten(pipeline: Pipeline, find: Find, within: tuple[str, ...] = ()) -> Flat:
    path, declared = (*within, pipeline.name), pipeline.spec.stages
    parts: dict[str, list[Stage]] = {}
    origins: list[Origin] = []
    for position, stage in enumerate(declared):
        parts[stage.name], homes = [stage], [pipeline]
        try:
            if stage.pipeline and stage.pipeline.name in path:
                raise Invalid(f"a Pipeline cannot contain itself: {' > '.join([*path, stage.pipeline.name])}")
            if stage.pipeline:
                limits.PIPELINE_DEPTH.check(len(path))
                inner = flatten(find(stage.pipeline, pipeline), find, path)
                parts[stage.name] = _embedded(stage, inner.pipeline, pipeline)
                homes = [origin.home for origin in inner.origins]
            limits.STAGES.check(len(origins) + len(homes))
        except Invalid as error:
            raise BadSpec(("spec", "stages", position, "pipeline"), str(error)) from None
        origins += [Origin(position, home) for home in homes]
    if not any(stage.pipeline for stage in declared):
        return Flat(pipeline, origins)
    flat = replace(pipeline, spec=replace(pipeline.spec, stages=_connected(declared, parts)))
    try:
        return Flat(to_pipeline(msgspec.to_builtins(flat)), origins)
    except BadSpec as error:
        at = error.path[2]
        assert isinstance(at, int)
        problem = f"as the stage {flat.spec.stages[at].name!r}: {error.problem}"
        raise BadSpec(("spec", "stages", origins[at].position), problem) from None


def _exits(stages: list[Stage]) -> list[Stage]:
    read = {name for names in sources(stages).values() for name in names}
    return [stage for stage in stages if stage.name not in read and not stage.execute]


def _embedded(outer: Stage, inner: Pipeline, parent: Pipeline) -> list[Stage]:
    """Under names of their own, with the settings that their Pipeline gave them."""
    spec, exits = inner.spec, _exits(inner.spec.stages)
    if unknown := outer.params.keys() - spec.params.keys():
        known = ", ".join(spec.params) or "none"
        raise Invalid(f"{inner.name} has no parameter {min(unknown)!r} (its spec.params has: {known})")
    if not exits or spec.stages[0].execute:
        raise Invalid(
            f"{inner.name} needs a first stage that takes entries, and one whose outputs it does not take"
        )
    if (first := spec.stages[0]).take and first.take.where:
        raise Invalid(
            f"{inner.name} cannot be nested while its first stage has a `where`; move that to this stage"
        )
    stages = []
    for position, stage in enumerate(spec.stages):
        takes_kind = position and stage.take and stage.take.kind and not stage.execute
        if takes_kind or (stage.write and stage.write.kind and stage not in exits):
            raise Invalid(
                f"{inner.name} cannot be nested: its stage {stage.name!r} passes entries by kind, which every"
                " use of it would share; connect its stages by their order, or with take.from"
            )
        take = stage.take and replace(stage.take, from_=[f"{outer.name}-{name}" for name in stage.take.from_])
        write = stage.write
        if stage in exits:  # what leaves is the parent's to name
            write = outer.write or Write()
            write = replace(write, set=(stage.write.set if stage.write else {}) | write.set)
        stages.append(
            replace(
                stage,
                name=f"{outer.name}-{stage.name}",
                take=take if take and (position or take.from_) else None,
                write=write,
                params=spec.params | outer.params | stage.params,
                watermarks=stage.watermarks or outer.watermarks or spec.watermarks,
                image=stage.image or outer.image or spec.image or parent.spec.image,
                env=stage.env + outer.env,
            )
        )
    return stages


def _connected(declared: list[Stage], parts: dict[str, list[Stage]]) -> list[Stage]:
    """Connectors to a nested Pipeline go to its first stage, and those from it come from its exits."""
    nested = {stage.name for stage in declared if stage.pipeline}
    exits = {
        name: [each.name for each in _exits(part)] if name in nested else [name]
        for name, part in parts.items()
    }
    stages: list[Stage] = []
    for stage, fed_by in zip(declared, sources(declared).values(), strict=True):
        first, *rest = parts[stage.name]
        take, looped = stage.take, first.take if stage.pipeline else None
        if looped and take and (take.kind or take.where):
            problem = f"{first.name!r} is part of a cycle, and so cannot have this `kind` or `where` too"
            raise BadSpec(("spec", "stages", declared.index(stage), "take"), problem)
        names = [name for source in fed_by for name in exits[source]] + (looped.from_ if looped else [])
        if names and (take or names != [stage.name for stage in stages[-1:]]):
            take = replace(take or Take(), from_=names)
        stages += [replace(first, take=take), *rest]
    return stages
