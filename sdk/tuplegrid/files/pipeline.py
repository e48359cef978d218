"""Loads a Pipeline with those that it nests, and checks that their handlers can be imported."""

from __future__ import annotations

import asyncio
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from itertools import groupby, zip_longest
from pathlib import Path

import msgspec

from tuplegrid.files.documents import Document, documents_in
from tuplegrid_operator.local import environment_of
from tuplegrid_space.errors import Invalid
from tuplegrid_worker.nesting import Origin, flatten
from tuplegrid_worker.pipeline import Nested, Pipeline
from tuplegrid_worker.plan import assignments
from tuplegrid_worker.tether import Tethered, describe_exit
from tuplegrid_worker.validation import BadSpec


@dataclass
class PipelineFile:
    pipeline: Pipeline
    """With nested Pipelines replaced by their stages."""
    folders: dict[str, Path]
    """For each stage, where its handlers are imported from."""
    _document: Document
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
                    raise self._document.locate(BadSpec(("spec", "stages", origin.position, field), problem))


def load(path: Path) -> PipelineFile:
    read = cache(documents_in)
    document = _outermost(path, list(read(path).values()))
    files = {id(document.pipeline): path}

    def find(nested: Nested, parent: Pipeline) -> Pipeline:
        file = files[id(parent)]
        if nested.file or nested.name not in read(file):
            file = file.parent / (nested.file or f"{nested.name}.yaml")
        if nested.name not in read(file):
            raise Invalid(f"{file} holds no Pipeline named {nested.name!r}")
        files[id(found := read(file)[nested.name].pipeline)] = file
        return found

    try:
        flat, origins = flatten(document.pipeline, find)
    except BadSpec as error:
        raise document.locate(error) from None
    homes = zip(flat.spec.stages, origins, strict=True)
    folders = {stage.name: files[id(origin.home)].absolute().parent for stage, origin in homes}
    return PipelineFile(flat, folders, document, origins)


def _outermost(path: Path, documents: list[Document]) -> Document:
    nested = {
        stage.pipeline.name for each in documents for stage in each.pipeline.spec.stages if stage.pipeline
    }
    # If all are nested there is a recursion, which flattening any of them names.
    found = [each for each in documents if each.pipeline.name not in nested] or documents[:1]
    if len(found) != 1:
        raise Invalid(
            f"{path}: it holds {len(found)} Pipelines; it must hold exactly one, and any that it nests"
        )
    return found[0]
