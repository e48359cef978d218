"""What a handler can ask of the worker, and tell it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tuplegrid_space.durations import Duration, seconds


class Reject(Exception):
    """Raise it to make the entry a dead letter at once, with this reason."""


class Retry(Exception):
    """Raise it to put the entry back for a while, without using up an attempt."""

    def __init__(self, after: Duration = 1.0) -> None:
        self.after = seconds(after, "after")
        super().__init__(f"the handler asked to be called again in {self.after:g} s")


def _no_space() -> Any:
    raise RuntimeError("this Context was made by hand: give it a space, as in `context.space = transaction`")


@dataclass(kw_only=True)
class Context:
    """A handler gets one if its second parameter is annotated with this class."""

    attempt: int = 1
    entry_id: str = ""
    """The same on every attempt, so it can make a side effect idempotent. In a batch, the first entry's."""
    entry_ids: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    stage: str = ""
    job: str | None = None
    key: Any = None
    """The value of the field that `gather.by` or `stateBy` names."""
    state: dict[str, Any] = field(default_factory=dict)
    """With `stateBy`, that key's state. Changes to it commit with the entry."""
    tallies: dict[str, float] = field(default_factory=dict, repr=False)
    """Amounts to add to the stage's running totals when the entry commits."""
    open_space: Callable[[], Any] = field(default=_no_space, repr=False)

    @cached_property
    def space(self) -> Any:
        """A Transaction (in an async handler, an AsyncTransaction) that commits together with the stage."""
        return self.open_space()


class WithoutSpace:
    """A Context for a sync link of an async chain, whose calls on the space would never be awaited."""

    def __init__(self, context: Context) -> None:
        vars(self)["_context"] = context

    def __getattr__(self, name: str) -> Any:
        if name == "space":
            raise Reject(
                "in a chain that has an async link, a link that uses context.space must be async too"
            )
        return getattr(self._context, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._context, name, value)
