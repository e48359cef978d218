"""Users' functions as links of a chain: what each wants to be given, and entries streaming through them."""

from __future__ import annotations

import inspect
import types
import typing
from collections import abc
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tuplegrid_space.entry import Entry, decode, encode
from tuplegrid_space.errors import Invalid


class Takes(Enum):
    ONE = auto()
    LIST = auto()
    STREAM = auto()
    ASYNC_STREAM = auto()


_SHAPES: dict[Any, Takes] = {
    **dict.fromkeys([list, abc.Sequence, abc.Collection, abc.Iterable], Takes.LIST),
    abc.Iterator: Takes.STREAM,
    **dict.fromkeys([abc.AsyncIterator, abc.AsyncIterable], Takes.ASYNC_STREAM),
}


@dataclass(frozen=True)
class Processor:
    function: Callable[..., Any]
    entry_class: type[Any] = dict
    takes: Takes = Takes.ONE
    is_async: bool = False
    context_parameter: str | None = None

    def call(self, argument: Any, context: object) -> Any:
        if self.context_parameter:
            return self.function(argument, **{self.context_parameter: context})
        return self.function(argument)

    def adapt(self, item: Any) -> Any:
        """As if it had been stored in between."""
        if isinstance(item, self.entry_class) or not isinstance(item, dict | Entry):
            return item
        return decode(encode(item), self.entry_class)


def processor(
    function: Any, name: str, *, context: type | None = None, default: type = dict, takes: Takes = Takes.ONE
) -> Processor:
    """`default` and `takes` stand in for what the annotation of its first parameter leaves open."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        if not callable(function):
            raise Invalid(f"{name} is not a function, but a {type(function).__name__}") from None
        return Processor(function, default, takes)
    target = function if inspect.isroutine(function) else getattr(function, "func", function.__call__)
    known = {context.__name__: context} if context else {}
    hints = {each.name: resolve(each.annotation, target, known) for each in signature.parameters.values()}
    parameter = next((each for each in list(hints)[1:] if context and context in _options(hints[each])), None)
    try:
        signature.bind(None, **({parameter: None} if parameter else {}))
    except TypeError:
        more = "at most one more parameter, annotated tuplegrid.Context" if context else "nothing else"
        raise Invalid(f"{name} must take the entry, and {more}") from None
    hint = next(iter(hints.values()))
    if shape := next(
        (each for cls, each in _SHAPES.items() if cls is (typing.get_origin(hint) or hint)), None
    ):
        takes, hint = shape, next(iter(typing.get_args(hint)), None)
    elif _class_of(hint):
        takes = Takes.ONE
    is_async = any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (target, inspect.unwrap(target))
    )
    return Processor(function, _class_of(hint) or default, takes, is_async, parameter)


def _class_of(hint: Any) -> type | None:
    if classes := [each for each in _options(hint) if isinstance(each, type) and issubclass(each, Entry)]:
        return next(base for base in classes[0].__mro__ if all(issubclass(each, base) for each in classes))
    return dict if dict in (hint, typing.get_origin(hint)) else None


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def resolve(annotation: Any, function: Any, known: dict[str, Any]) -> Any:
    """One annotation at a time, since others may name what is imported only for type checkers."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    names = {**vars(abc), **known, **getattr(inspect.unwrap(function), "__globals__", {})}
    try:
        return typing.get_type_hints(holder, names)["it"]
    except (NameError, TypeError):
        return None


def outputs_of(result: Any) -> Iterable[Any]:
    if isinstance(result, (dict, Entry, str, bytes)) or not isinstance(result, Iterable):
        return (result,)
    return _with_returned(result) if isinstance(result, types.GeneratorType) else result


def _with_returned(generator: Generator[Any, None, Any]) -> Iterator[Any]:
    """A function that yields may also `return` entries."""
    if isinstance(returned := (yield from generator), dict | Entry | list):
        yield from outputs_of(returned)


def pipe(chain: Sequence[Processor], items: Iterable[Any], context: object = None) -> Iterator[Any]:
    for link in chain:
        items = _through(link, items, context)
    return iter(items)


def _through(link: Processor, items: Iterable[Any], context: object) -> Iterator[Any]:
    arguments: Iterable[Any] = map(link.adapt, items)
    if link.takes is not Takes.ONE:
        arguments = [arguments if link.takes is Takes.STREAM else list(arguments)]
    for argument in arguments:
        for output in outputs_of(link.call(argument, context)):
            if output is not None:
                yield output


def pipe_async(
    chain: Sequence[Processor], items: AsyncIterable[Any] | Iterable[Any], context: object = None
) -> AsyncIterator[Any]:
    stream = async_outputs_of(items)
    for link in chain:
        stream = _through_async(link, stream, context)
    return stream


async def _through_async(link: Processor, items: AsyncIterable[Any], context: object) -> AsyncIterator[Any]:
    arguments: AsyncIterator[Any] = (link.adapt(item) async for item in items)
    if link.takes is Takes.ASYNC_STREAM:
        arguments = async_outputs_of([arguments])
    elif link.takes is not Takes.ONE:  # a plain iterator cannot wait for its next entry
        whole = [argument async for argument in arguments]
        arguments = async_outputs_of([whole if link.takes is Takes.LIST else iter(whole)])
    async for argument in arguments:
        async for output in async_outputs_of(link.call(argument, context)):
            yield output


async def async_outputs_of(result: Any) -> AsyncIterator[Any]:
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncIterable):
        async for output in result:
            if output is not None:
                yield output
    else:
        for output in outputs_of(result):
            if output is not None:
                yield output
