"""Reads the Pipelines in a YAML file, and points at the line of whatever is wrong with one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from tuplegrid_space import limits
from tuplegrid_space.errors import Invalid
from tuplegrid_worker.pipeline import Pipeline
from tuplegrid_worker.validation import BadSpec, FieldPath, to_pipeline

_FREE_FORM = ("where", "set", "params")
_is_surprising = re.compile(r"yes|no|on|off|[-+]?0\d+|.*:.*", re.IGNORECASE).fullmatch


@dataclass
class Document:
    path: Path
    _root: yaml.Node
    _data: Any

    @cached_property
    def pipeline(self) -> Pipeline:
        try:
            return to_pipeline(self._data)
        except BadSpec as error:
            raise self.locate(error) from None

    def locate(self, error: BadSpec) -> Invalid:
        return Invalid(f"{self.path}, line {_line_of(self._root, error.path)}: {error}")


def documents_in(path: Path) -> dict[str, Document]:
    """By name."""
    try:
        with path.open("rb") as file:
            source = file.read(limits.SPEC_SIZE.most + 1)
        limits.SPEC_SIZE.check(max(len(source), path.stat().st_size))
        return {name: Document(path, *found) for name, found in _pipelines_in(source).items()}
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
    """The file may hold other resources for kubectl too."""
    loader, documents = yaml.SafeLoader(source), []
    while loader.check_node():
        root = loader.get_node()
        assert root
        limits.SPEC_NODES.check(_count_nodes(root, {}))
        _refuse_surprises(root, in_data=False)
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
                if key.tag.endswith((":bool", ":null")):
                    raise Invalid(f"line {key.start_mark.line + 1}: put quotes around the name {key.value!r}")
                if key.value in names:
                    raise Invalid(f"line {key.start_mark.line + 1}: {key.value!r} is given twice; remove one")
                names.add(key.value)
        counted[id(node)] = 1 + sum(_count_nodes(child, counted) for child in children)
    return counted[id(node)]


def _refuse_surprises(node: yaml.Node, *, in_data: bool) -> None:
    """YAML 1.1, which kubectl reads too, takes NO for false, 01234 for 668, and 12:30 for 750."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _refuse_surprises(value, in_data=in_data or key.value in _FREE_FORM)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_surprises(item, in_data=in_data)
    elif in_data and node.tag.endswith((":bool", ":int", ":float")) and _is_surprising(node.value):
        raise Invalid(
            f"line {node.start_mark.line + 1}: YAML does not read {node.value} as text;"
            " put quotes around it, or write true, false or a plain number"
        )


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
