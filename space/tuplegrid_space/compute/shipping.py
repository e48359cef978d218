"""Pickles code so that it runs where it was never installed. Only `execute` stages and masters load this."""

from __future__ import annotations

import base64
import inspect
import io
import pickle
import site
import sys
import sysconfig
import types
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import msgspec

from tuplegrid_space.entry import Entry
from tuplegrid_space.keys import new_id

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ids: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


def _is_local(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    ours = module.partition(".")[0] in (
        "tuplegrid",
        "tuplegrid_space",
        "tuplegrid_worker",
        "tuplegrid_operator",
    )
    return module == "__main__" or (file.endswith(".py") and not file.startswith(_INSTALLED) and not ours)


@lru_cache(maxsize=1)
def _ship_local_modules(_how_many_are_imported: int) -> None:
    for name, module in list(sys.modules.items()):
        if _is_local(name) and module.__name__ == name:
            cloudpickle.register_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if (
            isinstance(value, type)
            and issubclass(value, Entry)
            and (value in _ids or _is_local(value.__module__))
        ):
            return _reduce_entry_class(value)
        if isinstance(value, BaseException) and type(value).__reduce__ is BaseException.__reduce__:
            # By default the class is called with `args`, which a constructor of its own does not expect.
            own_constructor = inspect.isfunction(type(value).__init__)
            return (_exception, (type(value), value.args), vars(value)) if own_constructor else NotImplemented
        return super().reducer_override(value)


def _exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return cls.__new__(cls, *args)


def _reduce_entry_class(cls: type[Entry]) -> Any:
    """cloudpickle adds a class's fields after making it, which is too late for a struct."""
    _classes[_ids.setdefault(cls, new_id())] = cls
    fields = msgspec.structs.fields(cls)
    declared = [(f.name, f.encode_name, f.default, f.default_factory) for f in fields]
    methods = {
        name: member
        for name, member in vars(cls).items()
        if name not in cls.__struct_fields__ and (not name.startswith("__") or hasattr(member, "__code__"))
    }
    return (
        _entry_class,
        (_ids[cls], cls.__name__, cls.__bases__, declared, cls.__schema__.kind),
        methods,
        None,
        None,
        _fill,
    )


def _entry_class(id: str, name: str, bases: tuple[type, ...], fields: list[Any], kind: str) -> type:
    """A class that comes back to where it was made is that very class."""
    if not (cls := _classes.get(id)):
        namespace: dict[str, Any] = {"__annotations__": {field: Any for field, *_ in fields}}
        for field, stored, default, factory in fields:
            namespace[field] = msgspec.field(name=stored, default=default, default_factory=factory)  # type: ignore[call-overload]
        cls = _classes[id] = types.new_class(name, bases, {"kind": kind}, lambda body: body.update(namespace))
        _ids[cls] = id
    return cls


def _fill(cls: type, methods: dict[str, Any]) -> None:
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])


def dumps(value: object) -> bytes:
    _ship_local_modules(len(sys.modules))
    _Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def ship(value: object) -> str:
    return base64.b64encode(dumps(value)).decode()


def unship(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))
