"""Imports a stage's handlers, and checks them against its spec."""

from __future__ import annotations

import difflib
import importlib
import inspect
import sys
import traceback
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import msgspec

from tuplegrid_space import compute
from tuplegrid_space.entry import Entry
from tuplegrid_space.errors import Invalid
from tuplegrid_space.processors import Processor, Takes, pipe, pipe_async, processor, resolve
from tuplegrid_worker.context import Context, WithoutSpace
from tuplegrid_worker.plan import Assignment, takes_all_of


def load(assignment: Assignment) -> Processor:
    """All that the stage does, as one function."""
    stage = assignment.stage
    takes = Takes.LIST if stage.gather or stage.batch else Takes.ONE
    compute.running_in = "execute" if stage.execute else "handler"
    if stage.command:
        from tuplegrid_worker.command import Command

        return Processor(Command(stage.command), takes=takes, context_parameter="context")
    if stage.execute:
        from tuplegrid_worker import execute

        execute.limit_memory(stage.execute)
        return Processor(execute.run_call, context_parameter="context")
    first, *rest = stage.chain or [stage.handler or ""]
    chain = [_link(first, takes), *map(_link, rest)]
    _check_ends(assignment, first, chain)
    if is_async := any(link.is_async for link in chain):
        chain = [
            link if link.is_async or not link.context_parameter else _without_space(link) for link in chain
        ]
    if stage.gather:
        from tuplegrid_worker.gather import gathering

        return gathering(chain, assignment.id, stage.gather.by)
    if not rest and chain[0].takes is takes:
        return chain[0]
    context = "context" if any(link.context_parameter for link in chain) else None
    function = partial(pipe_async if is_async else pipe, chain)
    return Processor(function, chain[0].entry_class, Takes.LIST, is_async, context)


def _link(reference: str, takes: Takes = Takes.ONE) -> Processor:
    owner, function = _import(reference)
    link = processor(function, reference, context=Context, takes=takes)
    if isinstance(owner, type) and issubclass(owner, Entry):  # a method, which a subclass may override
        name = function.__name__
        call = wraps(function)(lambda entry, **more: getattr(entry, name)(**more))
        return replace(link, function=call, entry_class=owner, takes=Takes.ONE)
    return link


def _without_space(link: Processor) -> Processor:
    def call(argument: Any, context: Context) -> Any:
        return link.call(argument, WithoutSpace(context))

    return replace(link, function=call, context_parameter="context")


def _check_ends(assignment: Assignment, reference: str, chain: list[Processor]) -> None:
    stage, first, last = assignment.stage, chain[0], chain[-1].function
    if first.takes is Takes.LIST and not (stage.batch or stage.gather):
        raise Invalid(
            f"{reference} takes a list, so its stage needs `batch`, such as batch: 64; an Iterator[...] needs none"
        )
    if stage.gather and all(link.takes is Takes.ONE for link in chain):
        raise Invalid(
            f"a gather gives all its entries at once; annotate {reference}'s as list[...] or Iterator[...]"
        )
    if stage.state_by and not any(link.context_parameter for link in chain):
        raise Invalid(f"{reference} needs a parameter annotated tuplegrid.Context, to reach context.state")
    if first.entry_class is not dict and stage.take and stage.take.kind == first.entry_class.__schema__.kind:
        first.entry_class.where(**dict.fromkeys(stage.take.where))  # a misspelt field must not just wait
    _check_returned_class(assignment, resolve(inspect.signature(last).return_annotation, last, {}))


def _check_returned_class(assignment: Assignment, returned: Any) -> None:
    """An Entry may keep its own kind, which the spec alone cannot show."""
    outlet = assignment.outlet
    if not (isinstance(returned, type) and issubclass(returned, Entry) and outlet.keeps(returned.__schema__)):
        return
    returned.where(**dict.fromkeys(outlet.set))
    for kind in (returned.__schema__.kind, *returned.__schema__.bases):
        if takes_all_of(assignment.queue, msgspec.structs.replace(outlet, kind=kind)):
            raise Invalid(
                f"the handler always returns {returned.__name__}, so the stage takes exactly what it"
                " writes and would never finish; give `take` a `where` that its outputs do not match"
            )


def _import(reference: str) -> tuple[Any, Any]:
    """The function, after the module or class that it is in."""
    module_name, _, path = reference.partition(":")
    try:
        found: Any = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            file = module_name.removesuffix(".py").replace(".", "/")
            raise Invalid(
                f"cannot import {reference}: there is no module {module_name!r};"
                f" put {file}.py in {sys.path[0]} (and name it without .py), or install its package"
            ) from None
        frames = [f for f in traceback.extract_tb(error.__traceback__)[2:] if not f.filename.startswith("<")]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise Invalid(f"cannot import {reference}: {type(error).__name__}: {error}{where}") from None
    for name in path.split("."):
        if not hasattr(found, name):
            guess = difflib.get_close_matches(name, dir(found), n=1)
            fix = f"did you mean {guess[0]!r}?" if guess else "define it there"
            raise Invalid(
                f"cannot import {reference}: {getattr(found, '__file__', found)} has no {name!r}; {fix}"
            )
        owner, found = found, getattr(found, name)
    return owner, found
