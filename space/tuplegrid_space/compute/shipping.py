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
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import msgspec

from tuplegrid_space.entry import Entry
from tuplegrid_space.keys import new_id

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ids: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
_is_original: WeakKeyDictionary[type, bool] = WeakKeyDictionary()
_STRUCT_OPTIONS = (
    *("frozen", "eq", "order", "cache_hash", "gc", "weakref", "dict", "repr_omit_defaults"),
    *("array_like", "omit_defaults", "forbid_unknown_fields", "tag_field", "tag"),
)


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
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, msgspec.Meta):
            return partial(msgspec.Meta, **dict(value.__rich_repr__())), ()
        if isinstance(value, BaseException) and type(value).__reduce__ is BaseException.__reduce__:
            # By default the class is called with `args`, which a constructor of its own does not expect.
            own_constructor = inspect.isfunction(type(value).__init__)
            return (_exception, (type(value), value.args), vars(value)) if own_constructor else NotImplemented
        return super().reducer_override(value)

    def _reduce_class(self, cls: type) -> Any:
        own_struct = issubclass(cls, msgspec.Struct) and (cls in _ids or _is_local(cls.__module__))
        reduced = _reduce_struct_class(cls) if own_struct else super().reducer_override(cls)
        match reduced:
            case (*rest, fill) if len(rest) == 5:  # by value, with a function that sets its state
                _is_original.setdefault(cls, True)
                return (*rest, partial(_fill_copy, fill))
        return reduced


def _exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return cls.__new__(cls, *args)


def _reduce_struct_class(cls: type[msgspec.Struct]) -> Any:
    """cloudpickle adds a class's fields after making it, which is too late for a struct."""
    _classes[_ids.setdefault(cls, new_id())] = cls
    fields = [field for field in msgspec.structs.fields(cls) if field.name in inspect.get_annotations(cls)]
    options = {option: getattr(cls.__struct_config__, option) for option in _STRUCT_OPTIONS}
    options["kw_only"] = not any(field.name in cls.__match_args__ for field in fields)
    if issubclass(cls, Entry):
        options["kind"] = cls.__schema__.kind
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in cls.__struct_fields__
        and (not name.startswith("__") or name == "__schema__" or hasattr(member, "__code__"))
    }
    # Types may refer to the class, so they come with its members. msgspec looks at them on first use.
    members["__annotations__"] = {field.name: field.type for field in fields}
    if has_post_init := hasattr(cls, "__post_init__"):
        members["__post_init__"] = cls.__post_init__
    declared = [(f.name, f.encode_name, f.default, f.default_factory) for f in fields]
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    arguments = (_ids[cls], cls.__name__, bases, options, declared, has_post_init)
    return _struct_class, arguments, members, None, None, _set_members


def _struct_class(
    id: str,
    name: str,
    bases: tuple[Any, ...],
    options: dict[str, Any],
    fields: list[Any],
    has_post_init: bool,
) -> type:
    """A class that comes back to where it was made is that very class."""
    if not (cls := _classes.get(id)):
        namespace: dict[str, Any] = {"__annotations__": {field: Any for field, *_ in fields}}
        for field, stored, default, factory in fields:
            namespace[field] = msgspec.field(name=stored, default=default, default_factory=factory)  # type: ignore[call-overload]
        if has_post_init:
            namespace["__post_init__"] = _post_init
        cls = _classes[id] = types.new_class(name, bases, options, lambda body: body.update(namespace))
        _ids[cls] = id
    return cls


def _post_init(struct: Any) -> None:
    """msgspec keeps the one that a class is made with. The sender has checked what arrives before the real one."""
    if type(struct).__post_init__ is not _post_init:
        type(struct).__post_init__(struct)


def _set_members(cls: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        setattr(cls, name, member)


def _fill_copy(fill: Callable[[type, Any], object], cls: type, state: Any) -> None:
    """An original is left alone: the methods that come back see only a snapshot of its module's globals."""
    if not _is_original.setdefault(cls, False):
        fill(cls, state)


def dumps(value: object) -> bytes:
    _ship_local_modules(len(sys.modules))
    _Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def ship(value: object) -> str:
    return base64.b64encode(dumps(value)).decode()


def unship(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))
