"""CSV cells are stored as text. This is how they find their field, and take its type."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import NODEFAULT, UNSET, inspect

from tuplegrid_space.errors import Misfit

Form = Literal["text", "number", "truth", "other"]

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
    form: Form = "text"
    has_default: bool = False
    default: Any = None
    """As JSON, and only from `column_of`."""

    def read(self, cell: Any) -> Any:
        """UNSET where the default applies."""
        if not isinstance(cell, str):
            return cell
        if self.has_default and not cell.strip():
            return UNSET
        if self.form in ("number", "truth"):
            value = number_or_truth(cell)
            return bool(value) if self.form == "truth" and value in (0, 1) else value
        return cell if self.form == "text" else cell.strip() or None

    def key_in(self, fields: Mapping[str, Any], *, text: bool) -> Any:
        """The value that a handler will see in this field, as JSON."""
        if (spelt := spelling_in(fields, self.name)) not in fields:
            raise Misfit(
                f"an entry has no field {self.name!r} to go by; it has: {', '.join(fields) or 'none'}"
            )
        key = self.read(fields[spelt]) if text else fields[spelt]
        return self.default if key is UNSET else key


@cache
def _fields(cls: type) -> dict[str, tuple[inspect.Field, Column]]:
    fields = info.fields if isinstance(info := inspect.type_info(cls), inspect.StructType) else ()
    return {f.encode_name: (f, Column(f.encode_name, _form_of(f.type), not f.required)) for f in fields}


def _form_of(declared: inspect.Type) -> Form:
    match declared:
        case inspect.Metadata():
            return _form_of(declared.type)
        case inspect.UnionType():
            forms = {_form_of(each) for each in declared.types if not isinstance(each, inspect.NoneType)}
            return forms.pop() if len(forms) == 1 else "other"
        case inspect.StrType():
            return "text"
        case inspect.BoolType():
            return "truth"
        case inspect.IntType() | inspect.FloatType():
            return "number"
        case inspect.LiteralType() if all(isinstance(value, int) for value in declared.values):
            return "number"
        case inspect.EnumType() if all(isinstance(member.value, int) for member in declared.cls):
            return "number"
    return "other"


def column_of(cls: type, name: str) -> Column:
    if (name := spelling_in(fields := _fields(cls), name)) not in fields:
        return Column(name)
    field, column = fields[name]
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    if default is NODEFAULT or default is UNSET:
        return column
    return msgspec.structs.replace(column, default=msgspec.to_builtins(default, enc_hook=str))


def match_cells(cells: Mapping[str, Any], cls: type) -> dict[str, Any]:
    spellings = {column_key(name): name for name in cells}
    fields = {}
    for _, column in _fields(cls).values():
        name = column.name if column.name in cells else spellings.get(column_key(column.name))
        if name is not None and (value := column.read(cells[name])) is not UNSET:
            fields[column.name] = value
    return fields
