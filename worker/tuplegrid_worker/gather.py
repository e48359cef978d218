"""Turns the chain of a gather stage into a handler of barriers and of groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import msgspec

from tuplegrid_space import limits, members
from tuplegrid_space.catalog import GROUP
from tuplegrid_space.cells import Column, column_of
from tuplegrid_space.entry import class_for, decode, fields_of
from tuplegrid_space.members import Part, Round
from tuplegrid_space.processors import Processor, async_outputs_of, pipe, pipe_async
from tuplegrid_space.template import canonical
from tuplegrid_space.transaction import AsyncTransaction
from tuplegrid_worker.context import Context


def gathering(chain: Sequence[Processor], stage: str, by: str | None) -> Processor:
    """With `by`, a barrier only writes one entry for each group, which then runs like any other."""

    column = column_of(chain[0].entry_class, by) if by else None

    def entries_of(part: Part) -> Iterator[Any]:
        cls = class_for(part.kind, chain[0].entry_class)
        return (decode(entry, cls, text=part.text) for entry in part.entries)

    async def parts_of(round: Round, context: Context, transaction: AsyncTransaction) -> AsyncIterator[Part]:
        store = (await transaction.space).store
        async for part in members.read(store, stage, context.job or "", round.through):
            yield part

    def call(round: Round, context: Context) -> Any:
        context.key, parts = round.key, iter(round.parts)
        if round.through and column:
            return context.space.run_async(
                lambda tx: _regroup(parts_of(round, context, tx), column, stage, tx)
            )
        if round.through:
            parts = context.space.iterate_async(lambda tx: parts_of(round, context, tx))
        return pipe(chain, (entry for part in parts for entry in entries_of(part)), context)

    def call_async(round: Round, context: Context) -> Any:
        context.key = round.key
        parts = parts_of(round, context, context.space) if round.through else async_outputs_of(round.parts)
        if round.through and column:
            return _regroup(parts, column, stage, context.space)
        return pipe_async(chain, (entry async for part in parts for entry in entries_of(part)), context)

    is_async = any(link.is_async for link in chain)
    return Processor(call_async if is_async else call, Round, is_async=is_async, context_parameter="context")


async def _regroup(parts: AsyncIterator[Part], by: Column, stage: str, transaction: AsyncTransaction) -> None:
    groups: dict[bytes, dict[tuple[str, bool], list[msgspec.Raw]]] = defaultdict(lambda: defaultdict(list))
    size = 0
    async for kind, text, entries in parts:
        limits.GROUPED_SIZE.check(size := size + sum(map(len, entries)))
        for entry in entries:
            groups[canonical(by.key_in(fields_of(entry), text=text))][kind, text].append(entry)
    rounds = (
        {"key": msgspec.Raw(key), "parts": [Part(*form, entries) for form, entries in forms.items()]}
        for key, forms in groups.items()
    )
    await transaction.write_many(rounds, kind=stage + GROUP)
