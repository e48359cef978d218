"""Every condition that tuplegrid reports, under one root."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuplegrid_space.dead import DeadLetter


class TuplegridError(Exception):
    """The root of all tuplegrid's errors."""


class Invalid(TuplegridError, ValueError):
    """An entry, template, name, spec or input cannot be used. Nothing was changed."""


class NoSuchSpace(Invalid):
    """The server has no space of that name."""


class Misfit(Invalid):
    """An entry does not fit the class that it is wanted as."""


class TooLarge(Invalid):
    """Something is past a stated limit. Nothing was changed."""


class Unavailable(TuplegridError):
    """The space cannot be reached or used."""


class OutcomeUnknown(Unavailable):
    """Contact was lost during a commit, which either happened whole or not at all."""


class Conflict(TuplegridError):
    """Somebody else changed an entry first. Nothing was changed."""


class LeaseExpired(TuplegridError):
    """The entry that a lease covered has expired or been taken."""


class Full(TuplegridError):
    """A queue stayed at its high watermark, or the store has no room.

    From `submit`, `job` holds the first `accepted` entries, which will be processed.
    """

    job: Any = None
    accepted = 0


class JobFailed(TuplegridError):
    """A job finished, and some of its entries are dead letters."""

    def __init__(self, job: str, count: int, first: DeadLetter) -> None:
        super().__init__(f"job {job} left {count} dead letter(s); the first, in {first.stage}: {first.error}")
        self.count = count
        self.first = first


class TaskFailed(TuplegridError):
    """The stage gave up on a call: it ran past the timeout, or its process died."""


class Missed(TuplegridError):
    """A listener may have missed entries. It goes on listening."""
