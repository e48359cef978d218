"""One call of a handler, in its runner: the arguments going in, and the outputs or the failure coming out."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tuplegrid_space import limits
from tuplegrid_space.entry import Schema, class_for, column_key, decode, encode_exactly, fields_of, key_in
from tuplegrid_space.errors import Invalid, Misfit, TooLarge
from tuplegrid_space.keys import NONE, new_id
from tuplegrid_space.outlet import Outlet
from tuplegrid_space.pack import Pack
from tuplegrid_space.processors import Processor, Takes, outputs_of
from tuplegrid_worker.context import Context, Reject, Retry
from tuplegrid_worker.protocol import Detail, Fate, Setup, Task

if TYPE_CHECKING:
    from tuplegrid_space.space import AsyncSpace

_OURS = str(Path(__file__).parent)


Item = tuple[type[Any], Pack, int]
"""An entry's class, its pack, and its position there."""


class Unusable(Reject):
    """An entry or a result that no retry can put right."""


class Outputs:
    """Each is encoded as it is yielded, so a generator may reuse one dict."""

    __slots__ = ("_outlet", "_size", "encoded", "schemas")

    def __init__(self, outlet: Outlet) -> None:
        self.encoded: list[msgspec.Raw] = []
        self.schemas: list[Schema | None] = []
        self._outlet = outlet
        self._size = 0

    def add(self, output: Any) -> None:
        if output is None:
            return
        try:
            self.encoded.append(encoded := self._outlet.encode(output))
            self._size += len(encoded)
            if len(self.encoded) > 1:
                limits.COMMIT_ENTRIES.check(len(self.encoded))
                limits.COMMIT_SIZE.check(self._size)
        except Invalid as error:
            raise Unusable(f"the handler's result cannot be written: {error}") from None
        self.schemas.append(self._outlet.schema_of(output))

    def add_result(self, result: Any) -> None:
        for output in outputs_of(result):
            self.add(output)


class Caller:
    def __init__(self, setup: Setup, handler: Processor, url: str | None) -> None:
        self.handler = handler
        self.outlet = setup.assignment.outlet
        self._setup = setup
        self._stage = setup.assignment.stage
        self._url = url
        kinds, take = frozenset(setup.assignment.queue.kinds), self._stage.take
        self._own_kinds = kinds if take and (take.kind or kinds & self.outlet.kinds) else frozenset()

    def steps(self, task: Task) -> Iterator[tuple[Item, ...]]:
        wanted = self.handler.entry_class
        items = (
            (cls, pack, position)
            for kind, pack in task.packs
            for cls in [class_for(kind, wanted)]
            for position in range(len(pack.entries))
        )
        return zip(items) if task.step == 1 else iter(lambda: tuple(islice(items, task.step)), ())

    def argument(self, items: tuple[Item, ...], keywords: dict[str, Context]) -> Any:
        for context in keywords.values() if self._stage.state_by else ():
            context.key = key_in(fields_of(items[0][1].entries[0]), self._stage.state_by or "")
        if self.handler.takes is Takes.LIST:
            return [decode(pack.entries[position], cls, text=pack.text) for cls, pack, position in items]
        cls, pack, position = items[0]
        return decode(pack.entries[position], cls, text=pack.text)

    def refuse_endless_loop(self, items: tuple[Item, ...], outputs: Outputs) -> None:
        """The spec cannot show that a handler hands back its entry unchanged, and in the same kind."""
        if not self._own_kinds:
            return
        _, pack, position = items[0]
        for output, schema in zip(outputs.encoded, outputs.schemas, strict=True):
            lineage = (schema.kind, *schema.bases) if schema else self.outlet.kinds
            if output == pack.entries[position] and self._own_kinds.intersection(lineage):
                raise Unusable(
                    "the handler returned its entry unchanged, so the stage takes exactly what it writes and would"
                    " never finish; change a field that `take` tests, or give the stage a `write`"
                )

    def keywords(self, task: Task, items: tuple[Item, ...]) -> dict[str, Context]:
        if not self.handler.context_parameter:
            return {}
        ids = [pack.entry_id(position) for _, pack, position in items]
        context = Context(
            attempt=items[0][1].attempts + 1,
            entry_id=ids[0],
            entry_ids=ids,
            params=self._stage.params,
            stage=self._stage.name,
            job=None if task.job == NONE else task.job,
            open_space=self._transaction,
        )
        if task.states:
            context.state = task.states[ids[0]]
        return {self.handler.context_parameter: context}

    def success(self, outputs: Outputs, keywords: dict[str, Context], change: Any) -> Detail | None:
        context = next(iter(keywords.values())) if keywords else None
        if context and context.state and not self._stage.state_by:
            raise Unusable("context.state is only kept in a stage with `stateBy`; give it one")
        if (
            change is None
            and not any(outputs.schemas)
            and not (context and (context.tallies or self._stage.state_by or self._stage.gather))
        ):
            return None
        detail = Detail(schemas=outputs.schemas, tallies=context.tallies if context else {})
        if change is not None:
            detail.change = msgspec.Raw(msgspec.json.encode(change))
        if context and self._stage.state_by:
            detail.state = _state_of(context)
        return detail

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


def transaction_of(keywords: dict[str, Context]) -> Any:
    """The context's, if the handler has used it."""
    return next((vars(context).get("space") for context in keywords.values()), None)


def _state_of(context: Context) -> msgspec.Raw:
    try:
        return encode_exactly(context.state)
    except Invalid as error:
        raise Unusable(f"context.state cannot be stored: {error}") from None


def failure(error: BaseException, argument: Any) -> Detail:
    if isinstance(error, Retry):
        return Detail(Fate.DEFERRED, str(error), after=error.after)
    if isinstance(error, Unusable | Misfit | TooLarge):
        return Detail(Fate.REJECTED, _text(str(error), 1000))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OURS)]
    trace = _text("".join(report.format()), 16_000)
    if isinstance(error, Reject):
        return Detail(Fate.REJECTED, _text(f"rejected: {report}", 1000), trace)
    summary = f"{type(error).__name__}: {report}".removesuffix(": ")
    if isinstance(error, KeyError) and isinstance(argument, dict):
        alike = [
            name for name in argument if column_key(name) == column_key(str(report)) and (name,) != error.args
        ]
        summary += f" (the entry spells it {alike[0]!r})" if alike else ""
    return Detail(Fate.FAILED, _text(summary, 1000), trace)


def _text(text: str, most: int) -> str:
    shortened = text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    return shortened.encode(errors="backslashreplace").decode()
