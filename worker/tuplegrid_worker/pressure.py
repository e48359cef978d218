"""Which queues a stage must wait for."""

from __future__ import annotations

from collections import defaultdict

from tuplegrid_space.catalog import Catalog
from tuplegrid_space.census import Census
from tuplegrid_space.status import fed_queues


def queues_to_respect(catalog: Catalog, census: Census, stage: str) -> set[str]:
    """Those that it writes to, except any from which entries come back to it: a cycle never waits on itself."""
    if stage not in catalog.stations:
        return set()
    writers: dict[str, set[str]] = defaultdict(set)
    for name, station in catalog.stations.items():
        for queue in fed_queues(station, census.tallies.get(name, {})):
            writers[queue].add(station.queue.id)
    station = catalog.stations[stage]
    upstream, frontier = set(), {station.queue.id}
    while frontier:
        upstream |= frontier
        frontier = {writer for queue in frontier for writer in writers[queue]} - upstream
    return fed_queues(station, census.tallies.get(stage, {})) - upstream
