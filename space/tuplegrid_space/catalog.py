"""What all clients must agree on to build the same keys: the kinds, and the queues that stages take from."""

from __future__ import annotations

from functools import cached_property

import msgspec

from tuplegrid_space import limits
from tuplegrid_space.entry import Schema
from tuplegrid_space.errors import Invalid
from tuplegrid_space.keys import NONE, digest
from tuplegrid_space.template import Where

FORMAT = 1
HALF_RESTORED = "half-restored"
"""The format until a restore has ended, so that clients refuse whatever an interrupted one leaves."""
BARRIER, GROUP = "/_barrier", "/_group"
"""After a gather stage's id, the kinds of the entries that its workers run."""


class Kind(msgspec.Struct, omit_defaults=True):
    bases: tuple[str, ...] = ()
    index: tuple[str, ...] = ()
    """Only ever grows, so that a key's indexed tokens are always the first few of these."""
    widths: tuple[int, ...] = (0,)
    """Each length that `index` has had. Keys of all these widths may exist."""


class Queue(msgspec.Struct, dict=True, omit_defaults=True):
    """A stage's template. Stages with equal templates share one queue."""

    kinds: tuple[str, ...]
    where: Where = {}
    order_by: str = ""
    gathers: str = ""
    """The id of the stage, if its matches wait as members of a gather."""

    @cached_property
    def id(self) -> str:
        """A gather's outlasts edits of its template, since members must not move while it may fire."""
        return digest(self.gathers or [sorted(self.kinds), self.where, self.order_by], size=6)


class Station(msgspec.Struct, omit_defaults=True):
    """A stage, as far as the space knows it."""

    name: str
    queue: Queue
    high: int
    low: int
    feeds: tuple[str, ...] = ()
    """The queues that its spec says it writes to. Handlers may write to others too."""
    ignores: tuple[str, ...] = ()
    """Of a gather: the stages that it does not wait for."""


class Route(msgspec.Struct, omit_defaults=True):
    """A pipeline, as far as the space knows it."""

    stations: list[Station]
    paused: bool = False


class Layout(msgspec.Struct, frozen=True):
    """How entries of one kind are filed today."""

    index: tuple[str, ...]
    queues: tuple[Queue, ...]
    routing: str
    """Stands for `queues` in the key, which shows up the entries that were filed under other stages."""

    @property
    def needs_fields(self) -> bool:
        return bool(self.index) or any(queue.where or queue.order_by for queue in self.queues)


class Catalog(msgspec.Struct, dict=True):
    format: int = FORMAT
    kinds: dict[str, Kind] = {}
    pipelines: dict[str, Route] = {}

    @cached_property
    def stations(self) -> dict[str, Station]:
        """By stage id: `<pipeline>/<stage>`."""
        return {f"{name}/{s.name}": s for name, route in self.pipelines.items() for s in route.stations}

    @cached_property
    def queues(self) -> dict[str, Queue]:
        return {station.queue.id: station.queue for station in self.stations.values()}

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        return {}

    def layout(self, kind: str) -> Layout:
        if kind not in self._layouts:
            known = self.kinds.get(kind, Kind())
            lineage = {kind, *known.bases}
            takers = [queue for _, queue in sorted(self.queues.items()) if lineage.intersection(queue.kinds)]
            takers += [
                Queue((), gathers=stage)
                for stage in self.gathers()
                if kind in (stage + BARRIER, stage + GROUP)
            ]
            routing = digest([queue.id for queue in takers], size=4) if takers else NONE
            self._layouts[kind] = Layout(known.index, tuple(takers), routing)
        return self._layouts[kind]

    def gathers(self, pipeline: str | None = None) -> list[str]:
        """The ids of the gather stages."""
        stages = [queue.gathers for queue in self.queues.values() if queue.gathers]
        return [stage for stage in stages if pipeline in (None, stage.partition("/")[0])]

    def family(self, kind: str) -> list[str]:
        """The kind and its subtypes."""
        return [kind, *(name for name, known in self.kinds.items() if kind in known.bases and name != kind)]

    def route(self, pipeline: str) -> Route:
        if pipeline not in self.pipelines:
            known = ", ".join(self.pipelines) or "none"
            raise Invalid(
                f"this space has no pipeline named {pipeline!r} (it has: {known}); run or apply it first"
            )
        return self.pipelines[pipeline]

    def watermarks(self, queue: str) -> tuple[int, int] | None:
        """The strictest of those that its stages set. A gather has none, as it waits for its writers."""
        sharing = [s for s in self.stations.values() if s.queue.id == queue and not s.queue.gathers]
        return (min(s.high for s in sharing), min(s.low for s in sharing)) if sharing else None

    def knows(self, schema: Schema) -> bool:
        known = self.kinds.get(schema.kind, Kind())
        return set(schema.bases) <= set(known.bases) and set(schema.index) <= set(known.index)

    def learn(self, schema: Schema) -> Catalog:
        known = self.kinds.get(schema.kind, Kind())
        index = tuple(dict.fromkeys(known.index + schema.index))
        limits.INDEXED_FIELDS.check(len(index))
        bases = tuple(dict.fromkeys(known.bases + schema.bases))
        grown = Kind(bases, index, tuple(sorted({*known.widths, len(index)})))
        return Catalog(FORMAT, {**self.kinds, schema.kind: grown}, self.pipelines)

    def with_route(self, pipeline: str, route: Route | None) -> Catalog:
        others = {name: other for name, other in self.pipelines.items() if name != pipeline}
        return Catalog(FORMAT, self.kinds, {**others, pipeline: route} if route else others)
