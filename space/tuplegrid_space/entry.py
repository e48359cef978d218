"""Entries as users declare them, and their passage to and from JSON."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import msgspec

from tuplegrid_space import limits
from tuplegrid_space.cells import column_key, match_cells
from tuplegrid_space.errors import Invalid, Misfit

if TYPE_CHECKING:
    from tuplegrid_space.template import Template

Fields = dict[str, Any]
T = TypeVar("T")


class Schema(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the space must know of a kind in order to file and find its entries."""

    kind: str
    bases: tuple[str, ...] = ()
    index: tuple[str, ...] = ()


_classes: dict[str, type[Entry]] = {}


class _EntryMeta(msgspec.StructMeta):
    def __new__(
        mcls,
        name: str,
        bases: tuple[type, ...],
        namespace: dict[str, Any],
        /,
        *,
        index: Sequence[str] = (),
        kind: str | None = None,
        **options: Any,
    ) -> _EntryMeta:
        for option in ("omit_defaults", "array_like"):
            if options.get(option):
                raise Invalid(
                    f"{name} cannot have {option}: templates need every field stored under its name"
                )
        cls: Any = super().__new__(mcls, name, bases, namespace, **{"kw_only": True, **options})
        if not any(isinstance(base, _EntryMeta) for base in bases):
            cls.__schema__ = Schema("")
            return cls  # type: ignore[no-any-return]
        parents = [
            base.__schema__ for base in cls.__mro__[1:] if issubclass(base, Entry) and base is not Entry
        ]
        own = [cls.stored_name(field) for field in ([index] if isinstance(index, str) else index)]
        inherited = [field for parent in reversed(parents) for field in parent.index]
        cls.__schema__ = Schema(
            check_kind(kind or name), tuple(p.kind for p in parents), tuple(dict.fromkeys(inherited + own))
        )
        _classes[cls.__schema__.kind] = cls
        return cls  # type: ignore[no-any-return]


@dataclass_transform(kw_only_default=True, field_specifiers=(msgspec.field,))
class Entry(msgspec.Struct, metaclass=_EntryMeta):
    """A typed entry. Its kind is the class's name, unless `kind=` gives another.

    Templates match on any field; `index=` names those that the server should be able to search.
    """

    __schema__: ClassVar[Schema]

    if TYPE_CHECKING:

        def __init_subclass__(cls, index: Sequence[str] = (), kind: str | None = None, **options: Any): ...

    @classmethod
    def where(cls, **conditions: Any) -> Template[Self]:
        """A template for entries of this class and its subclasses whose fields meet the conditions."""
        from tuplegrid_space.template import Template

        return Template.for_class(cls, conditions)

    @classmethod
    def stored_name(cls, field: str) -> str:
        names = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
        if field not in names:
            raise Invalid(f"{cls.__name__} has no field {field!r}; its fields are: {', '.join(names)}")
        return names[field]


AnyEntry = Entry | Fields


def check_kind(kind: str) -> str:
    if not isinstance(kind, str) or not kind:
        raise Invalid(f"a kind is a name such as 'Document', not {kind!r}")
    limits.KIND_LENGTH.check(len(kind.encode()))
    return kind


_encode = msgspec.json.Encoder().encode
_decode_fields = msgspec.json.Decoder(Fields).decode


def encode(entry: object) -> msgspec.Raw:
    if not isinstance(entry, (dict, Entry)):
        raise Invalid(f"an entry is a dict or an Entry, not {type(entry).__name__}")
    try:
        data = _encode(entry)
    except RecursionError:
        raise Invalid(f"the entry contains itself, or is nested past {limits.NESTING.most} levels") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise Invalid(f"the entry cannot be serialised as JSON: {error}") from None
    if len(data) > 2 * limits.NESTING.most:  # shorter ones cannot be past either limit
        limits.ENTRY_SIZE.check(len(data))
        if data.count(b"{") + data.count(b"[") > limits.NESTING.most:
            limits.NESTING.check(sum(1 for _ in _levels(entry)))
    return msgspec.Raw(data)


def encode_exactly(entry: object) -> msgspec.Raw:
    """For what is read back and updated, where a key or a number that came back changed would go unnoticed."""
    data = encode(entry)
    for value in chain.from_iterable(_levels(entry)):
        for key in value if isinstance(value, dict) else ():
            if not isinstance(key, str):
                raise Invalid(
                    f"JSON's keys are text, so {key!r} would come back as another; use str({key!r})"
                )
        _check_finite_parts(value)
    return data


def check_finite(value: object) -> None:
    for container in chain.from_iterable(_levels([value])):
        _check_finite_parts(container)


def _check_finite_parts(container: Any) -> None:
    for part in _parts(container):
        if isinstance(part, float) and not math.isfinite(part):
            raise Invalid(f"JSON has no {part}, so it would count as None")


def check_types(data: msgspec.Raw, cls: type[Entry]) -> None:
    """A struct's constructor does not, and a bad entry would fail every reader."""
    decode(data, cls)


def encode_update(entry: object, old: msgspec.Raw, *, text: bool) -> tuple[msgspec.Raw, bool]:
    """Fields that an Entry's class does not declare stay as they were. Also says whether any CSV cells remain."""
    data = encode(entry)
    if not isinstance(entry, Entry):
        return data, text
    check_types(data, type(entry))
    spelt = column_key if text else str
    declared = set(map(spelt, entry.__struct_encode_fields__))
    others = {name: value for name, value in fields_of(old).items() if spelt(name) not in declared}
    return (encode(others | fields_of(data)), text) if others else (data, False)


def _levels(entry: object) -> Iterator[list[Any]]:
    level = [entry]
    while level:
        yield level
        level = [part for value in level for part in _parts(value) if isinstance(part, _CONTAINERS)]


_CONTAINERS = (dict, list, tuple, msgspec.Struct)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    return value.values() if isinstance(value, dict) else value


def fields_of(data: msgspec.Raw) -> Fields:
    return _decode_fields(data)


def class_for(kind: str, wanted: type[Any] = object) -> type[Any]:
    """The most exact class that this process knows for a stored kind, within the class asked for."""
    known = _classes.get(kind)
    if known and issubclass(known, wanted):
        return known
    return dict if wanted is object else wanted


@cache
def _decoder(cls: type[Any]) -> Callable[[msgspec.Raw], Any]:
    return msgspec.json.Decoder(cls).decode


def decode(data: msgspec.Raw, cls: type[T], *, text: bool = False) -> T:
    """Build an entry. With `text`, its fields are CSV cells, which take the types that the class declares."""
    try:
        if text and issubclass(cls, Entry):
            return msgspec.convert(match_cells(fields_of(data), cls), cls, strict=False)
        return _decoder(cls)(data)  # type: ignore[arg-type,no-any-return]
    except msgspec.ValidationError as error:
        numeric = text and str(error).startswith(("Expected `int", "Expected `float"))
        fix = "; a number is written like 1234.5, with no unit, comma or space" if numeric else ""
        if str(error).startswith("Expected `float`, got `null`"):
            fix = "; NaN and infinities are stored as null too, which needs `float | None`"
        raise Misfit(f"the entry does not fit {cls.__name__}: {error}{fix}") from None
