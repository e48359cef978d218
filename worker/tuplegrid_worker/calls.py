"""One call of a handler, in its runner: the arguments going in, and the outputs coming out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec

from tuplegrid_space import limits
from tuplegrid_space.cells import Column, column_of
from tuplegrid_space.entry import Schema, check_types, class_for, decode, encode_exactly, fields_of
from tuplegrid_space.errors import Invalid, Misfit
from tuplegrid_space.keys import NONE, new_id
from tuplegrid_space.pack import Pack
from tuplegrid_space.processors import Processor, Takes
from tuplegrid_worker.context import Context
from tuplegrid_worker.failures import Unusable
from tuplegrid_worker.protocol import Detail, Setup, Task

if TYPE_CHECKING:
    from tuplegrid_space.change import Change
    from tuplegrid_space.space import AsyncSpace

Item = tuple[type[Any], Pack, int]
"""An entry's class, its pack, and its position there."""


class Caller:
    """What all calls share."""

    def __init__(self, setup: Setup, handler: Processor, url: str | None) -> None:
        self.handler = handler
        self.outlet = setup.assignment.outlet
        self.stage = setup.assignment.stage
        self.takes_list = handler.takes is Takes.LIST
        kinds, take = frozenset(setup.assignment.queue.kinds), self.stage.take
        self.looping_kinds = kinds if take and (take.kind or kinds & self.outlet.kinds) else frozenset()
        """Those that the stage both takes and may write."""
        self.state_by = column_of(handler.entry_class, self.stage.state_by) if self.stage.state_by else None
        self._params = msgspec.json.encode(self.stage.params)
        self._setup = setup
        self._url = url

    def steps(self, task: Task) -> Iterator[tuple[Item, ...]]:
        wanted = self.handler.entry_class
        items = (
            (cls, pack, position)
            for kind, pack in task.packs
            for cls in [class_for(kind, wanted)]
            for position in range(len(pack.entries))
        )
        return zip(items) if task.step == 1 else iter(lambda: tuple(islice(items, task.step)), ())

    def context(self, task: Task, items: tuple[Item, ...]) -> Context:
        ids = [pack.entry_id(position) for _, pack, position in items]
        context = Context(
            attempt=items[0][1].attempts + 1,
            entry_id=ids[0],
            entry_ids=ids,
            params=msgspec.json.decode(self._params),  # its own, which it may change
            stage=self.stage.name,
            job=None if task.job == NONE else task.job,
            open_space=self._transaction,
        )
        if self.state_by:
            context.key = _state_key(self.state_by, items[0][1])
            context.state = task.states[ids[0]]
        return context

    @cached_property
    def _space(self) -> AsyncSpace:
        # Imported here, because most handlers never need a NATS client of their own.
        from tuplegrid_space.space import AsyncSpace
        from tuplegrid_space.store import Store

        return AsyncSpace(Store(self._setup.assignment.space, self._url, patience=math.inf))

    def _transaction(self) -> Any:
        from tuplegrid_space.sync import Transaction
        from tuplegrid_space.transaction import AsyncTransaction

        transaction = AsyncTransaction(self._space, holder=f"{self._setup.hold}-{new_id()}")
        return transaction if self.handler.is_async else Transaction(transaction)


def _state_key(column: Column, pack: Pack) -> Any:
    fields = fields_of(pack.entries[0])
    key = column.key_in(fields, text=pack.text)
    # Entries are ordered by what is stored, so this one has not waited for the others with its key.
    if pack.text and key not in (None, "") and not str(column.key_in(fields, text=False)).strip():
        raise Misfit(
            f"the cell for {column.name!r} is empty; `stateBy` cannot go by a default, so fill it in"
        )
    return key


class Call:
    argument: Any = None
    _context: Context | None = None
    _size = 0

    def __init__(self, caller: Caller, items: tuple[Item, ...]) -> None:
        self.outputs: list[msgspec.Raw] = []
        self._schemas: list[Schema | None] = []
        self._caller = caller
        self._items = items

    def start(self, task: Task) -> Any:
        """Returns what the handler does, which may have yet to be awaited or iterated."""
        caller, handler = self._caller, self._caller.handler
        if caller.takes_list:
            self.argument = [decode(pack.entries[i], cls, text=pack.text) for cls, pack, i in self._items]
        else:
            cls, pack, position = self._items[0]
            self.argument = decode(pack.entries[position], cls, text=pack.text)
        if not handler.context_parameter:
            return handler.function(self.argument)
        self._context = caller.context(task, self._items)
        return handler.call(self.argument, self._context)

    def add(self, output: Any) -> None:
        """Each is encoded as it is yielded, so a generator may reuse one dict."""
        if output is None:
            return
        outlet = self._caller.outlet
        try:
            self.outputs.append(encoded := outlet.encode(output))
            if schema := outlet.schema_of(output):
                check_types(encoded, type(output))
            self._size += len(encoded)
            if len(self.outputs) > 1:
                limits.COMMIT_ENTRIES.check(len(self.outputs))
                limits.COMMIT_SIZE.check(self._size)
        except Invalid as error:
            raise Unusable(f"the handler's result cannot be written: {error}") from None
        self._schemas.append(schema)
        if self._caller.looping_kinds:
            self._refuse_endless_loop(encoded, schema)

    def _refuse_endless_loop(self, output: msgspec.Raw, schema: Schema | None) -> None:
        """The spec cannot show that a handler hands back its entry unchanged, and in the same kind."""
        _, pack, position = self._items[0]
        lineage = (schema.kind, *schema.bases) if schema else self._caller.outlet.kinds
        if output == pack.entries[position] and self._caller.looping_kinds.intersection(lineage):
            raise Unusable(
                "the handler returned its entry unchanged, so the stage takes exactly what it writes and would"
                " never finish; change a field that `take` tests, or give the stage a `write`"
            )

    @property
    def transaction(self) -> Any:
        """The context's, if the handler has used it."""
        return self._context and vars(self._context).get("space")

    def success(self, change: Change | None) -> Detail | None:
        """None if the outputs say it all."""
        context, stage = self._context, self._caller.stage
        if context and context.state and not stage.state_by:
            raise Unusable("context.state is only kept in a stage with `stateBy`; give it one")
        if not (context and (change is not None or context.tallies or stage.state_by or stage.gather)):
            return Detail(schemas=self._schemas) if any(self._schemas) else None
        detail = Detail(schemas=self._schemas, tallies=context.tallies)
        if stage.state_by:
            try:
                detail.state = encode_exactly(context.state)
            except Invalid as error:
                raise Unusable(f"context.state cannot be stored: {error}") from None
        if change is not None:
            detail.change = msgspec.Raw(msgspec.json.encode(change))
            self.transaction._end()  # or else a handler that keeps it would lose its later writes
        return detail
