"""Reads a Pipeline from YAML, and points at the line of whatever is wrong with it."""

from __future__ import annotations

import asyncio
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tuplegrid_operator.local import environment_of
from tuplegrid_space import limits
from tuplegrid_space.errors import Invalid
from tuplegrid_worker.nesting import Origin, flatten
from tuplegrid_worker.pipeline import Nested, Pipeline
from tuplegrid_worker.plan import assignments
from tuplegrid_worker.tether import Tethered, describe_exit
from tuplegrid_worker.validation import BadSpec, FieldPath, to_pipeline


@dataclass
class PipelineFile:
    path: Path
    pipeline: Pipeline
    """With nested Pipelines replaced by their stages."""
    folders: dict[str, Path]
    """For each stage, where its handlers are imported from."""
    _root: yaml.Node
    _origins: list[Origin]

    async def check_handlers(self) -> None:
        """They are imported in another process, with their stage's environment, as a worker would."""
        planned = zip(self.pipeline.spec.stages, assignments(self.pipeline), self._origins, strict=True)
        for (environment, folder), run in groupby(
            planned, lambda s: (environment_of(s[0]), self.folders[s[0].name])
        ):
            stages, checked, origins = zip(*run, strict=True)
            command = [sys.executable, "-P", "-m", "tuplegrid_worker.check", str(folder)]
            command += [msgspec.json.encode(assignment).decode() for assignment in checked]
            child = Tethered(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            try:
                verdicts = (await asyncio.to_thread(child.process.communicate))[0].splitlines()
            finally:
                child.kill()
            crash = f"the process that imported the handler {describe_exit(child.wait())}"
            for origin, stage, verdict in zip_longest(origins, stages, verdicts):
                if problem := msgspec.json.decode(verdict) if verdict else crash:
                    field = "command" if stage.command else "chain" if stage.chain else "handler"
                    field = field if origin.home.name == self.pipeline.name else "pipeline"
                    raise _located(
                        self.path, self._root, BadSpec(("spec", "stages", origin.position, field), problem)
                    )


def load(path: Path) -> PipelineFile:
    root, pipeline = _load(path, None)
    files = {id(pipeline): path}
    read = cache(_load)

    def find(nested: Nested, parent: Pipeline) -> Pipeline:
        file = files[id(parent)]
        if nested.file or nested.name not in _documents(file):
            file = file.parent / (nested.file or f"{nested.name}.yaml")
        _, found = read(file, nested.name)
        files[id(found)] = file
        return found

    try:
        flat, origins = flatten(pipeline, find)
    except BadSpec as error:
        raise _located(path, root, error) from None
    homes = zip(flat.spec.stages, origins, strict=True)
    folders = {stage.name: files[id(origin.home)].absolute().parent for stage, origin in homes}
    return PipelineFile(path, flat, folders, root, origins)


def _load(path: Path, name: str | None) -> tuple[yaml.Node, Pipeline]:
    """With no name, the one Pipeline in the file that no other there uses."""
    documents = _documents(path)
    try:
        found = []
        for root, data in (
            documents.values() if name is None else [documents[name]] if name in documents else []
        ):
            found.append((root, to_pipeline(data)))
    except BadSpec as error:
        raise _located(path, root, error) from None
    used = {stage.pipeline.name for _, each in found for stage in each.spec.stages if stage.pipeline}
    found = [each for each in found if each[1].name not in used] or found[:1]
    if name and not found:
        raise Invalid(f"{path} holds no Pipeline named {name!r}")
    if len(found) != 1:
        raise Invalid(
            f"{path}: it holds {len(found)} Pipelines; it must hold exactly one, and any that it nests"
        )
    return found[0]


def _documents(path: Path) -> dict[str, tuple[yaml.Node, Any]]:
    try:
        with path.open("rb") as file:
            source = file.read(limits.SPEC_SIZE.most + 1)
        limits.SPEC_SIZE.check(max(len(source), path.stat().st_size))
        return _pipelines_in(source)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        hint = (
            "indent with spaces, not tabs" if "'\\t'" in problem else "check the indentation and quotes there"
        )
        raise Invalid(
            f"{path}, line {mark.line + 1 if mark else 1}: this is not valid YAML ({problem}); {hint}"
        ) from None
    except RecursionError:
        raise Invalid(f"{path}: it is nested too deeply, or an alias refers to itself") from None
    except (yaml.YAMLError, ValueError) as error:
        raise Invalid(f"{path}: {error}") from None


def _pipelines_in(source: bytes) -> dict[str, tuple[yaml.Node, Any]]:
    """By name. The file may hold other resources for kubectl too."""
    loader, documents = yaml.SafeLoader(source), []
    while loader.check_node():
        root = loader.get_node()
        assert root
        limits.SPEC_NODES.check(_count_nodes(root, {}))
        if (data := loader.construct_document(root)) is not None:
            documents.append((root, data))
    if len(documents) > 1:
        documents = [
            (root, data)
            for root, data in documents
            if isinstance(data, dict) and data.get("kind") == "Pipeline"
        ]
    named = {_name_in(data): (root, data) for root, data in documents}
    if len(named) < len(documents):
        raise Invalid(f"it holds {len(documents)} Pipelines, and some share a name")
    return named


def _name_in(data: Any) -> str:
    match data:
        case {"metadata": {"name": str(name)}}:
            return name
    return ""


def _count_nodes(node: yaml.Node, counted: dict[int, int]) -> int:
    """Without expanding aliases. Also refuses a key given twice, which YAML libraries let the last one win."""
    if id(node) not in counted:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children, names = [value for _, value in node.value], set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise Invalid(f"line {key.start_mark.line + 1}: a field's name must be plain text")
                if key.value in names:
                    raise Invalid(f"line {key.start_mark.line + 1}: {key.value!r} is given twice; remove one")
                names.add(key.value)
        counted[id(node)] = 1 + sum(_count_nodes(child, counted) for child in children)
    return counted[id(node)]


def _located(path: Path, root: yaml.Node, error: BadSpec) -> Invalid:
    return Invalid(f"{path}, line {_line_of(root, error.path)}: {error}")


def _line_of(node: yaml.Node, path: FieldPath) -> int:
    line = node.start_mark.line
    for part in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            node = node.value[part]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == part:
                    node, line = value, key.start_mark.line
    return int(line) + 1
