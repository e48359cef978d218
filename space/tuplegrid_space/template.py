"""Templates, and whether an entry's fields match one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, Generic, TypeVar, get_args

import msgspec

from tuplegrid_space.entry import Entry, Fields, check_finite, check_kind
from tuplegrid_space.errors import Invalid

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
E = TypeVar("E", bound=Entry)


def canonical(value: Any) -> bytes:
    """One spelling for each JSON value: 1 and 1.0 share theirs, while 1, "1" and true do not."""
    return msgspec.json.encode(_whole(value), order="sorted")


def _whole(value: Any) -> Any:
    match value:
        case float() if value.is_integer():
            return int(value)
        case list():
            return [_whole(item) for item in value]
        case dict():
            return {name: _whole(item) for name, item in value.items()}
    return value


def _equal(value: Any, wanted: Any) -> bool:
    return bool(value == wanted) and (isinstance(value, str) or canonical(value) == canonical(wanted))


def _ordering(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def test(value: Any, bound: Any) -> bool:
        if type(bound) is not str:
            return type(value) in (int, float) and compare(value, bound)
        if type(value) is not str:
            return False
        if (limit := _as_time(bound)) is not None and type(moment := _as_time(value)) is type(limit):
            return compare(moment, limit)
        return compare(value, bound)

    return test


@lru_cache(maxsize=64)
def _as_time(text: str) -> object:
    """As text, times in different zones or with fractions of a second would be in the wrong order."""
    for cls in (datetime, time, timedelta):
        with suppress(msgspec.ValidationError):
            moment: Any = msgspec.convert(text, cls)
            return moment if cls is timedelta else moment.replace(tzinfo=moment.tzinfo or UTC)
    return None


def _like(value: Any, pattern: str) -> bool:
    from fnmatch import fnmatchcase  # matches in linear time, whatever the pattern

    glob = pattern.translate(str.maketrans({"%": "*", "_": "?", "*": "[*]", "?": "[?]", "[": "[[]"}))
    return isinstance(value, str) and fnmatchcase(value, glob)


_BOUND = (int, float, str)
_OPERATORS: dict[str, tuple[Callable[[Any, Any], bool], tuple[type, ...] | None]] = {
    "eq": (_equal, None),
    "ne": (lambda value, other: not _equal(value, other), None),
    "lt": (_ordering(operator.lt), _BOUND),
    "le": (_ordering(operator.le), _BOUND),
    "gt": (_ordering(operator.gt), _BOUND),
    "ge": (_ordering(operator.ge), _BOUND),
    "in": (lambda value, options: any(_equal(value, option) for option in options), (list,)),
    "like": (_like, (str,)),
}
OPERATORS = tuple(_OPERATORS)

Where = dict[str, dict[str, Any]]
"""For each field, its tests: {"size": {"ge": 1, "lt": 10}}."""


def parse_where(conditions: Mapping[str, Any]) -> Where:
    """Read conditions as YAML and JSON give them: a plain value means equality, a mapping holds tests."""
    try:
        plain = msgspec.json.decode(msgspec.json.encode(dict(conditions)))
    except (TypeError, ValueError) as error:
        raise Invalid(f"a template holds a value that no entry can have: {error}") from None
    check_finite(dict(conditions))
    where = {field: tests if isinstance(tests, dict) else {"eq": tests} for field, tests in plain.items()}
    for field, tests in where.items():
        if not tests:
            raise Invalid(f"{field}: there is no test; to ask for an empty object, write {{eq: {{}}}}")
        for name, operand in tests.items():
            if name not in _OPERATORS:
                raise Invalid(f"{field}: {name!r} is no test; use one of {', '.join(OPERATORS)}")
            if (types := _OPERATORS[name][1]) and type(operand) not in types:
                needed = " or ".join(each.__name__ for each in types)
                raise Invalid(f"{field}: {name!r} needs {needed}, not {operand!r}")
    return where


def matches(where: Where, fields: Fields) -> bool:
    """A field that the entry lacks counts as None."""
    return all(
        _OPERATORS[name][0](fields.get(field), operand)
        for field, tests in where.items()
        for name, operand in tests.items()
    )


def equalities(where: Where) -> Fields:
    return {field: tests["eq"] for field, tests in where.items() if "eq" in tests}


@dataclass(frozen=True)
class Is:
    """A test of one field, for `where`: `Document.where(size=Is.between(1, 10))`."""

    tests: dict[str, Any]

    @staticmethod
    def lt(bound: object) -> Is:
        return Is({"lt": bound})

    @staticmethod
    def le(bound: object) -> Is:
        return Is({"le": bound})

    @staticmethod
    def gt(bound: object) -> Is:
        return Is({"gt": bound})

    @staticmethod
    def ge(bound: object) -> Is:
        return Is({"ge": bound})

    @staticmethod
    def ne(value: object) -> Is:
        return Is({"ne": value})

    @staticmethod
    def between(low: object, high: object) -> Is:
        """Both ends are included."""
        return Is({"ge": low, "le": high})

    @staticmethod
    def one_of(options: Iterable[object]) -> Is:
        if isinstance(options, str | bytes):
            raise Invalid(f"one_of takes a list of values, such as [{options!r}]")
        return Is({"in": list(options)})

    @staticmethod
    def like(pattern: str) -> Is:
        """As in SQL: % stands for any text, and _ for one character."""
        return Is({"like": pattern})


def _from_keywords(conditions: Mapping[str, Any]) -> Where:
    where = {f: c.tests if isinstance(c, Is) else {"eq": c} for f, c in conditions.items()}
    for field, tests in where.items():
        if any(isinstance(operand, Decimal) for operand in tests.values()):
            _check_unordered(field, tests)
    return parse_where(where)


def _check_unordered(field: str, tests: Mapping[str, Any]) -> None:
    if any(_OPERATORS[name][1] is _BOUND for name in tests):
        raise Invalid(f"{field}: a Decimal is stored as text, and cannot be ordered; store an int or a float")


@dataclass(frozen=True)
class Template(Generic[T_co]):
    """Describes the entries to read or take. An empty `kind` stands for every kind."""

    kind: str
    where: Where
    cls: type[T_co]

    @staticmethod
    def of(kind: str | None = None, /, **conditions: Any) -> Template[Fields]:
        """A template by the kind's name, whose matches are plain dicts."""
        return Template("" if kind is None else check_kind(kind), _from_keywords(conditions), dict)

    @staticmethod
    def for_class(entry_class: type[E], conditions: Mapping[str, Any]) -> Template[E]:
        stored = {entry_class.stored_name(field): value for field, value in conditions.items()}
        where = _from_keywords(stored)
        for field in msgspec.structs.fields(entry_class):
            if Decimal in (field.type, *get_args(field.type)):
                _check_unordered(field.name, where.get(field.encode_name, {}))
            if "eq" in where.get(field.encode_name, {}) and stored[field.encode_name] is not None:
                try:
                    msgspec.convert(where[field.encode_name]["eq"], field.type)
                except msgspec.ValidationError as error:
                    raise Invalid(f"no {entry_class.__name__} can have that {field.name}: {error}") from None
        return Template(entry_class.__schema__.kind, where, entry_class)


Like = Template[T] | type[T]
"""A template, or an Entry class, which matches all its entries."""


def as_template(template: Like[T]) -> Template[T]:
    if isinstance(template, Template):
        return template
    if isinstance(template, type) and issubclass(template, Entry):
        return template.where()
    raise Invalid(f"expected a template such as Document.where(...) or Template.of('Kind'), not {template!r}")
