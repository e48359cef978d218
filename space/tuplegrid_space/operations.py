"""What a space and a transaction have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tuplegrid_space.durations import Duration, deadline_of
from tuplegrid_space.entry import AnyEntry
from tuplegrid_space.errors import Invalid
from tuplegrid_space.filing import Drafts, draft
from tuplegrid_space.template import Like, Template, as_template

T = TypeVar("T")


class Operations(ABC):
    """A `timeout` is in seconds or a timedelta: zero does not wait, and None waits for ever."""

    @abstractmethod
    async def _get(
        self, templates: list[Template[Any]], limit: int, deadline: float, *, take: bool, if_exists: bool
    ) -> list[Any]: ...

    @abstractmethod
    async def write_drafts(self, drafts: list[Drafts]) -> None: ...

    async def write_many(
        self,
        entries: Iterable[AnyEntry],
        *,
        kind: str | None = None,
        lease: Duration | None = None,
        delay: Duration = 0,
    ) -> None:
        """Write all of the entries, or none."""
        await self.write_drafts(draft(entries, kind, lease, delay))

    async def _one(
        self, template: Like[T], timeout: Duration | None, take: bool, if_exists: bool
    ) -> T | None:
        found = await self._get(
            [as_template(template)], 1, deadline_of(timeout), take=take, if_exists=if_exists
        )
        return found[0] if found else None

    async def read(self, template: Like[T], timeout: Duration | None = 0) -> T | None:
        """A copy of any matching entry."""
        return await self._one(template, timeout, take=False, if_exists=False)

    async def take(self, template: Like[T], timeout: Duration | None = 0) -> T | None:
        """Remove and return any matching entry. One entry never goes to two takers."""
        return await self._one(template, timeout, take=True, if_exists=False)

    async def read_if_exists(self, template: Like[T], timeout: Duration | None = 10) -> T | None:
        """Like `read`, but waits only while every match is held by a transaction or a running handler."""
        return await self._one(template, timeout, take=False, if_exists=True)

    async def take_if_exists(self, template: Like[T], timeout: Duration | None = 10) -> T | None:
        """Like `take`, but waits only while every match is held by a transaction or a running handler."""
        return await self._one(template, timeout, take=True, if_exists=True)

    async def take_many(
        self, templates: Like[T] | Sequence[Like[T]], limit: int = 100, timeout: Duration | None = 0
    ) -> list[T]:
        """Take up to `limit` entries that match any of the templates. Waits only for the first."""
        if not isinstance(limit, int) or limit < 1:
            raise Invalid(f"limit must be 1 or more, not {limit!r}")
        several = templates if isinstance(templates, list | tuple) else [templates]
        wanted = [as_template(each) for each in several]  # type: ignore[arg-type]
        return await self._get(wanted, limit, deadline_of(timeout), take=True, if_exists=False)
