"""Imports a handler, and reads from its signature how it wants to be called."""

from __future__ import annotations

import difflib
import importlib
import inspect
import sys
import traceback
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tuplegrid_space.entry import Entry
from tuplegrid_space.errors import Invalid
from tuplegrid_worker.context import Context
from tuplegrid_worker.plan import Assignment, takes_all_of


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    entry_class: type[Any]
    is_async: bool
    context_parameter: str | None


def load(assignment: Assignment) -> Handler:
    stage = assignment.stage
    if stage.command:
        from tuplegrid_worker.command import Command

        return Handler(Command(stage.command), dict, is_async=False, context_parameter="context")
    if stage.execute:
        from tuplegrid_worker import compute

        compute.limit_memory(stage.execute)
        return Handler(compute.run_call, dict, is_async=False, context_parameter="context")
    assert stage.handler
    owner, function = _import(stage.handler)
    handler = _inspect(stage.handler, function, batch=bool(stage.batch))
    if isinstance(owner, type) and issubclass(owner, Entry):  # a method, which a subclass may override
        method = function.__name__
        handler = replace(
            handler, function=lambda entry, **more: getattr(entry, method)(**more), entry_class=owner
        )
    if (
        handler.entry_class is not dict
        and stage.take
        and stage.take.kind == handler.entry_class.__schema__.kind
    ):
        handler.entry_class.where(**dict.fromkeys(stage.take.where))  # a misspelt field must not just wait
    _check_returned_class(assignment, _resolve(inspect.signature(function).return_annotation, function))
    return handler


def _check_returned_class(assignment: Assignment, returned: Any) -> None:
    """An Entry may keep its own kind, which the spec alone cannot show."""
    outlet = assignment.outlet
    if not (isinstance(returned, type) and issubclass(returned, Entry) and outlet.keeps(returned.__schema__)):
        return
    returned.where(**dict.fromkeys(outlet.set))
    for kind in (returned.__schema__.kind, *returned.__schema__.bases):
        if takes_all_of(assignment.queue, msgspec.structs.replace(outlet, kind=kind)):
            raise Invalid(
                f"{assignment.stage.handler} always returns {returned.__name__}, so the stage takes exactly what it"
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


def _inspect(reference: str, function: Any, batch: bool) -> Handler:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise Invalid(f"{reference} is not a function, but a {type(function).__name__}") from None
    target = function if inspect.isroutine(function) else getattr(function, "func", function.__call__)
    hints = {name: _resolve(each.annotation, target) for name, each in signature.parameters.items()}
    context = next((name for name in list(hints)[1:] if Context in _options(hints[name])), None)
    try:
        signature.bind(None, **({context: None} if context else {}))
    except TypeError:
        raise Invalid(
            f"{reference} must take the entry, and at most one more parameter, annotated tuplegrid.Context"
        ) from None
    hint = next(iter(hints.values()))
    if batch:
        hint = next(iter(typing.get_args(hint)), dict)
    elif list in (hint, typing.get_origin(hint)):
        raise Invalid(f"{reference} takes a list, so its stage needs `batch`, such as batch: 64")
    classes = [each for each in _options(hint) if isinstance(each, type) and issubclass(each, Entry)]
    entry_class = (
        next(base for base in classes[0].__mro__ if all(issubclass(c, base) for c in classes))
        if classes
        else dict
    )
    is_async = any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (target, inspect.unwrap(target))
    )
    return Handler(function, entry_class, is_async, context)


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _resolve(annotation: Any, function: Any) -> Any:
    """One annotation at a time, since others may name what is imported only for type checkers."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    names = {"Context": Context, **getattr(inspect.unwrap(function), "__globals__", {})}
    try:
        return typing.get_type_hints(holder, names)["it"]
    except (NameError, TypeError):
        return None
