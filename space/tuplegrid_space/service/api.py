"""The operations of the HTTP API. Their signatures give both the checks on requests and the OpenAPI description."""

import base64
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

from msgspec import Meta, Struct

from tuplegrid_space import filing
from tuplegrid_space.change import Change
from tuplegrid_space.dead import DeadLetter
from tuplegrid_space.durations import deadline_of
from tuplegrid_space.errors import LeaseExpired, Missed, Unavailable
from tuplegrid_space.holders import deadline_of_hold, is_timed, timed_holder
from tuplegrid_space.keys import Key, State, new_id
from tuplegrid_space.pack import Put, Stored
from tuplegrid_space.search import READABLE, TAKEABLE, Match
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.status import SpaceStatus
from tuplegrid_space.template import Template, parse_where

Kind = Annotated[str, Meta(min_length=1, max_length=200)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
HoldSeconds = Annotated[float, Meta(gt=0, le=86_400)]
_MOST_DEAD_LETTERS = 100


class Body(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Item(Body):
    kind: Kind
    fields: dict[str, Any]


class Writing(Body):
    entries: list[Item]
    lease: Seconds | None = None
    delay: Seconds = 0

    def drafts(self) -> list[filing.Drafts]:
        return [
            d for item in self.entries for d in filing.draft([item.fields], item.kind, self.lease, self.delay)
        ]


class Question(Body):
    """`where` is as in a stage's `take`. With no kind, every kind matches."""

    kind: Kind | None = None
    where: dict[str, Any] = {}

    def template(self) -> Template[dict[str, Any]]:
        return Template(Template.of(self.kind).kind, parse_where(self.where), dict)


class Reading(Question):
    timeout: Annotated[float, Meta(ge=0, le=300)] = 0


class Taking(Reading):
    lease: HoldSeconds = 30


class Held(Body):
    hold: Annotated[str, Meta(max_length=4000)]


class Renewing(Held):
    lease: HoldSeconds = 30


class Committing(Held):
    entries: list[Item] = []


class Selection(Body):
    ids: Annotated[list[str] | None, Meta(description="If left out, all of them.")] = None


class Found(Struct):
    entry: Item | None = None


class Taken(Found):
    hold: str | None = None


class Count(Struct):
    count: int


class Event(Struct, omit_defaults=True):
    """One of three: an entry; a possible gap; or neither, which says that the listener is connected."""

    entry: Item | None = None
    missed: str | None = None


class Operation(NamedTuple):
    path: str
    function: Callable[..., Any]
    body: type[Body] | None
    answer: Any

    @property
    def method(self) -> str:
        return "post" if self.body else "get"


OPERATIONS: list[Operation] = []
F = TypeVar("F", bound=Callable[..., Any])


def operation(function: F) -> F:
    hints = get_type_hints(function)
    path = "/v1/spaces/{space}/" + function.__name__.replace("_", "/")
    OPERATIONS.append(Operation(path, function, hints.get("body"), hints["return"]))
    return function


@operation
async def write(space: AsyncSpace, body: Writing) -> Count:
    """Write all of the entries, or none. This creates the space if need be."""
    await space.write_drafts(body.drafts())
    return Count(len(body.entries))


async def _find(
    space: AsyncSpace,
    body: Reading,
    states: tuple[State, ...],
    claim: Callable[[Match], Awaitable[list[Stored] | None]],
) -> Item | None:
    found: list[Item] = []

    async def claim_first(matches: list[Match]) -> list[Stored] | None:
        written = await claim(matches[0])
        found.append(Item(kind=matches[0].stored.kind, fields=matches[0].entries[0]))
        return written

    await space.finder.get(
        space.finder.search([body.template()], states), 1, claim_first, deadline_of(body.timeout)
    )
    return found[0] if found else None


@operation
async def read(space: AsyncSpace, body: Reading) -> Found:
    """A copy of any matching entry, or null if none comes within `timeout` seconds."""

    async def leave(_: Match) -> None:
        return None

    return Found(await _find(space, body, READABLE, leave))


@operation
async def take(space: AsyncSpace, body: Taking) -> Taken:
    """Hold any matching entry for `lease` seconds. Unless the hold is committed by then, the entry comes back."""
    taken = Taken()

    async def hold(match: Match) -> list[Stored]:
        held = _held(space, filing.part_of(match.stored, match.positions), body.lease)
        written = await space.store.commit(
            Change([match.stored], [held, *filing.without(match.stored, match.positions)])
        )
        taken.hold = _name_of(held)
        return written

    taken.entry = await _find(space, body, TAKEABLE, hold)
    return taken


def _held(space: AsyncSpace, put: Put, seconds: float) -> Put:
    return filing.held(put, timed_holder(space.store.now() + seconds, new_id()))


def _name_of(held: Put) -> str:
    """It is the key itself, so that any replica of the service can act on it."""
    return base64.urlsafe_b64encode(str(held.key).encode()).decode()


async def _holding(space: AsyncSpace, body: Held) -> Stored:
    with suppress(ValueError, IndexError):
        text = base64.urlsafe_b64decode(body.hold).decode("ascii")
        key = Key.parse(text)
        exact = text.isprintable() and not set(text) & set("*> ") and ".." not in text
        if (
            exact
            and is_timed(key.mark)
            and deadline_of_hold(key.mark) > space.store.now()
            and (stored := await space.store.get(key))
        ):
            return stored
    raise LeaseExpired(
        "there is no such hold: its lease has ended, or it has been committed, aborted or renewed"
    )


@operation
async def commit(space: AsyncSpace, body: Committing) -> Count:
    """Remove the held entry and write these, all or nothing. They join the held entry's job."""
    drafts, stored = Writing(entries=body.entries).drafts(), await _holding(space, body)
    for each in drafts:
        each.job = stored.key.job
    await space.store.commit(Change([stored], drafts=drafts))
    return Count(len(body.entries))


@operation
async def abort(space: AsyncSpace, body: Held) -> Count:
    """Give the held entry back."""
    await space.store.release([await _holding(space, body)])
    return Count(1)


@operation
async def renew(space: AsyncSpace, body: Renewing) -> Held:
    """Replace a hold by one that lasts `lease` seconds from now."""
    stored = await _holding(space, body)
    renewed = _held(space, filing.whole(stored), body.lease)
    await space.store.commit(Change([stored], [renewed]))
    return Held(hold=_name_of(renewed))


@operation
async def count(space: AsyncSpace, body: Question) -> Count:
    """How many entries a read could return."""
    return Count(await space.count(body.template()))


@operation
async def events(space: AsyncSpace, body: Question) -> AsyncIterator[Event]:
    """Server-sent events for the matching entries that are written from now on."""
    async with await space.notify(body.template()) as listener:
        yield Event()
        while not listener.closed:
            try:
                fields = await listener.get(timeout=15)
                yield Event() if fields is None else Event(Item(kind=listener.kind, fields=fields))
            except Missed as gap:
                yield Event(missed=str(gap))
            except Unavailable as error:  # the status has been sent
                yield Event(missed=str(error))
                return


@operation
async def status(space: AsyncSpace) -> SpaceStatus:
    """Each pipeline's queues, totals and replicas."""
    return await space.status()


@operation
async def dead(space: AsyncSpace) -> list[DeadLetter]:
    """The oldest 100 dead letters."""
    letters = []
    async for letter in space.dead.list():
        letters.append(letter)
        if len(letters) == _MOST_DEAD_LETTERS:
            break
    return letters


@operation
async def dead_retry(space: AsyncSpace, body: Selection) -> Count:
    """Put dead letters back in their queues."""
    return Count(await space.dead.retry(ids=None if body.ids is None else set(body.ids)))
