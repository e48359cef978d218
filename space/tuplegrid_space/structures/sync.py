"""The dictionary and the barrier for code without asyncio. Both can travel to the grid with a function."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, MutableMapping, ValuesView
from typing import TYPE_CHECKING, Any

from tuplegrid_space.shell import Shell, blocking
from tuplegrid_space.structures.barrier import AsyncBarrier
from tuplegrid_space.structures.dictionary import MISSING, AsyncDictionary

if TYPE_CHECKING:
    from tuplegrid_space.sync import Space


class Dictionary(Shell[AsyncDictionary], MutableMapping[Any, Any]):
    """A value is a copy: changing it in place changes nothing in the space. Each method is atomic for each key."""

    change = blocking(AsyncDictionary.change)
    setdefault = blocking(AsyncDictionary.setdefault)
    pop = blocking(AsyncDictionary.pop)
    clear = blocking(AsyncDictionary.clear)

    def __init__(self, space: Space, name: str) -> None:
        super().__init__(space._inner.dictionary(name), space._loop)
        self._arguments = (space, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"<Dictionary {self._inner.name!r}>"

    def __getitem__(self, key: Any) -> Any:
        if (value := self._run(self._inner.get(key, MISSING))) is MISSING:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._run(self._inner.set(key, value))

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def update(self, items: Any = (), /, **more: Any) -> None:
        self._run(self._inner.update(dict(items, **more)))

    def __len__(self) -> int:
        return self._run(self._inner.count())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())

    def copy(self) -> dict[Any, Any]:
        """All of it, as a plain dict. It is no snapshot."""
        return dict(self._run(self._inner.items()))

    def items(self) -> ItemsView[Any, Any]:
        return self.copy().items()

    def values(self) -> ValuesView[Any]:
        return self.copy().values()


class Barrier(Shell[AsyncBarrier]):
    wait = blocking(AsyncBarrier.wait)

    def __init__(self, space: Space, name: str, parties: int) -> None:
        super().__init__(space._inner.barrier(name, parties), space._loop)
        self._arguments = (space, name, parties)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
