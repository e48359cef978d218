"""A process that loads the handlers of the stages given, and prints for each its problem, or null."""

import os
import sys

import msgspec

from tuplegrid_space.errors import Invalid
from tuplegrid_worker.handler import load
from tuplegrid_worker.plan import Assignment


def main(folder: str, *stages: str) -> None:
    verdicts = os.dup(1)
    os.dup2(2, 1)  # whatever a module prints is no verdict
    sys.path.insert(0, folder)
    for stage in stages:
        problem = None
        try:
            load(msgspec.json.decode(stage, type=Assignment))
        except Invalid as error:
            problem = str(error)
        os.write(verdicts, msgspec.json.encode(problem) + b"\n")
    os._exit(0)  # without waiting for threads that a module has started


if __name__ == "__main__":
    main(*sys.argv[1:])
