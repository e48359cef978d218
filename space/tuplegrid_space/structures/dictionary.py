"""A mapping that is shared by name. Its keys and values are JSON."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from tuplegrid_space.entry import encode_exactly
from tuplegrid_space.errors import Invalid
from tuplegrid_space.keys import digest
from tuplegrid_space.store import Store
from tuplegrid_space.structures.shelf import Shelf

KIND = "Dictionary"
MISSING: Any = object()
_AT_ONCE = 900


class _Item(msgspec.Struct):
    key: Any
    value: Any


_decode = msgspec.json.Decoder(_Item).decode


def id_of(key: Any) -> str:
    try:
        plain = msgspec.json.decode(msgspec.json.encode(key))
        hash(key)
    except (TypeError, ValueError, OverflowError):
        raise Invalid(f"a key is text, a number or a tuple of those, not {type(key).__name__}") from None
    if _hashable(plain) != key:
        raise Invalid(f"the key {key!r} would come back as {plain!r}; use text, a number or a tuple of those")
    return digest(plain)


def item_of(key: Any, value: Any) -> msgspec.Raw | None:
    return None if value is MISSING else encode_exactly({"key": key, "value": value})


def value_of(item: msgspec.Raw | None, default: Any = MISSING) -> Any:
    return default if item is None else _decode(item).value


def _hashable(key: Any) -> Any:
    if isinstance(key, dict):  # only a stage's state can have one
        key = list(key.items())
    return tuple(map(_hashable, key)) if isinstance(key, list | tuple) else key


class AsyncDictionary:
    """Each method is atomic for each key."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self._shelf = Shelf(store, KIND, name)

    async def get(self, key: Any, default: Any = None) -> Any:
        return value_of((await self._shelf.get(id_of(key))).entry, default)

    async def _swap(self, key: Any, update: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Returns the value before and after, either of which may be MISSING."""
        before = after = MISSING

        def replace(item: msgspec.Raw | None) -> msgspec.Raw | None:
            nonlocal before, after
            before = value_of(item)
            return item_of(key, after := update(before))

        await self._shelf.swap(id_of(key), replace)
        return before, after

    async def change(self, key: Any, update: Callable[[Any], Any], default: Any = None) -> Any:
        """Replace the value, or `default`, by `update(value)`, and return that. A conflict calls it again."""
        fresh = item_of(key, default)  # `update` may change its argument in place
        return (await self._swap(key, lambda value: update(value_of(fresh) if value is MISSING else value)))[
            1
        ]

    async def set(self, key: Any, value: Any) -> None:
        await self._swap(key, lambda _: value)

    async def setdefault(self, key: Any, default: Any = None) -> Any:
        return await self.change(key, lambda value: value, default)

    async def pop(self, key: Any, default: Any = MISSING) -> Any:
        before, _ = await self._swap(key, lambda _: MISSING)
        if before is MISSING and default is MISSING:
            raise KeyError(key)
        return default if before is MISSING else before

    async def update(self, items: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = (), /, **more: Any) -> None:
        encoded = [(id_of(key), item_of(key, value)) for key, value in dict(items, **more).items()]

        async def put(id: str, item: msgspec.Raw | None) -> None:
            await self._shelf.swap(id, lambda _: item)

        for start in range(0, len(encoded), _AT_ONCE):
            await asyncio.gather(*(put(*each) for each in encoded[start : start + _AT_ONCE]))

    async def items(self) -> list[tuple[Any, Any]]:
        """In no set order. It is no snapshot."""
        entries = [
            (await self._shelf.get(stored.key.id)).entry if stored.pack.blob else stored.pack.entries[0]
            for stored in await self._shelf.contents()
        ]
        return [(_hashable(item.key), item.value) for item in map(_decode, filter(None, entries))]

    async def count(self) -> int:
        return len(await self._shelf.contents())

    async def clear(self) -> None:
        await self._shelf.remove(await self._shelf.contents())
