"""The handler of a stage that has opted in, with `execute`, to run whatever code is submitted to it."""

from __future__ import annotations

import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tuplegrid_space import limits, tallies
from tuplegrid_space.compute import PYTHON
from tuplegrid_space.compute.shipping import ship, unship
from tuplegrid_space.entry import Fields
from tuplegrid_worker.context import Context, Reject
from tuplegrid_worker.pipeline import Execute


@lru_cache(maxsize=16)
def _function(shipped: str, _master: str) -> Any:
    """A function can have state, which must not pass from one master to the next."""
    return unship(shipped)


def limit_memory(execute: Execute) -> None:
    most = int(execute.memory[:-2]) * (2**20 if execute.memory.endswith("Mi") else 2**30)
    has_own_process = threading.current_thread() is threading.main_thread()  # not so in `run_pipeline`
    if has_own_process and sys.platform == "linux":  # elsewhere this limit does not cover what malloc maps
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def run_call(call: Fields, context: Context) -> Fields:
    """What the submitted code raises is its result, and no reason to try again."""
    if call.get("python") != PYTHON:
        raise Reject(f"the code was made by Python {call.get('python')}, and this stage runs {PYTHON}")
    outcome, started = {"id": call["id"]}, time.process_time()
    try:
        arguments, keywords = unship(call["arguments"])
        outcome["result"] = ship(_function(call["function"], call["master"])(*arguments, **keywords))
        limits.ENTRY_SIZE.check(len(outcome["result"]) + 100)
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        outcome = {
            "id": call["id"],
            "traceback": "".join(traceback.format_exception(type(error), error, frames)),
        }
        try:
            outcome["error"] = ship(error)
        except Exception:
            outcome["error"] = ship(RuntimeError(repr(error)))
    context.tallies[tallies.TASKS + call["submitter"]] = 1
    context.tallies[tallies.CPU_SECONDS + call["submitter"]] = time.process_time() - started
    return outcome


def call_each(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
    """One chunk of an executor's `map`."""
    return [function(*arguments) for arguments in calls]
