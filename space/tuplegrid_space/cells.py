"""CSV cells are stored as text. This is how they find their field, and take its type."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import UNSET, inspect

from tuplegrid_space.errors import Misfit

_padding = re.compile(r"^(?:\+|(-))?0*(?=\d)")
_decode_scalar = msgspec.json.Decoder(int | float | bool | None).decode


def column_key(name: str) -> str:
    """What stays of a column's name whichever way people spell it: 'Zip Code' is zip_code."""
    return "".join(filter(str.isalnum, name.casefold()))


def spelling_in(fields: Mapping[str, Any], name: str) -> str:
    """The name under which an entry has that field: a table's column may be spelt another way."""
    if name in fields:
        return name
    return next((each for each in fields if column_key(each) == column_key(name)), name)


def number_or_truth(cell: str) -> Any:
    """Or else the cell as it is."""
    try:
        return _decode_scalar(_padding.sub(r"\1", cell.strip().lower()) or "null")
    except (msgspec.DecodeError, UnicodeError):
        return cell


class Column(msgspec.Struct):
    """How a class reads one field from a cell. It is plain data, so that a process without the class can too."""

    name: str
    form: Literal["text", "number", "other"] = "text"
    has_default: bool = False
    default: Any = None

    def read(self, cell: Any) -> Any:
        """UNSET where the default applies."""
        if not isinstance(cell, str):
            return cell
        if self.has_default and not cell.strip():
            return UNSET
        if self.form == "number":
            return number_or_truth(cell)
        return cell if self.form == "text" else cell.strip() or None

    def key_in(self, fields: Mapping[str, Any], *, text: bool) -> Any:
        """The value that a handler will see in this field."""
        if (spelt := spelling_in(fields, self.name)) not in fields:
            raise Misfit(
                f"an entry has no field {self.name!r} to go by; it has: {', '.join(fields) or 'none'}"
            )
        key = self.read(fields[spelt]) if text else fields[spelt]
        return self.default if key is UNSET else key


@cache
def _columns(cls: type) -> list[Column]:
    if not isinstance(info := inspect.type_info(cls), inspect.StructType):
        return []
    return [
        Column(
            field.encode_name,
            _form_of(field.type),
            not field.required,
            None if field.default in (msgspec.NODEFAULT, UNSET) else msgspec.to_builtins(field.default),
        )
        for field in info.fields
    ]


def _form_of(declared: inspect.Type) -> Literal["text", "number", "other"]:
    match declared:
        case inspect.Metadata():
            return _form_of(declared.type)
        case inspect.UnionType():
            forms = {_form_of(each) for each in declared.types if not isinstance(each, inspect.NoneType)}
            return forms.pop() if len(forms) == 1 else "other"
        case inspect.StrType():
            return "text"
        case inspect.IntType() | inspect.FloatType() | inspect.BoolType():
            return "number"
    return "other"


def column_of(cls: type, name: str) -> Column:
    by_name = {column.name: column for column in _columns(cls)}
    return by_name.get(spelling_in(by_name, name)) or Column(name)


def match_cells(cells: Mapping[str, Any], cls: type) -> dict[str, Any]:
    spellings = {column_key(name): name for name in cells}
    fields = {}
    for column in _columns(cls):
        name = column.name if column.name in cells else spellings.get(column_key(column.name))
        if name is not None and (value := column.read(cells[name])) is not UNSET:
            fields[column.name] = value
    return fields
