"""Prometheus metrics. They are read from the space, so they exist at zero replicas and outlive every worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tuplegrid_space import tallies
from tuplegrid_space.status import SpaceStatus, StageStatus

_LABELS = ["space", "pipeline", "stage"]
_GAUGES: dict[str, tuple[str, Callable[[StageStatus], float | None]]] = {
    "queue_depth": ("Entries waiting or running.", lambda stage: stage.depth),
    "in_flight": ("Handler calls that are running.", lambda stage: stage.running),
    "delayed": ("Entries waiting for their next attempt or their delay.", lambda stage: stage.delayed),
    "dead_letters": ("Entries that the stage has given up on.", lambda stage: stage.dead),
    "watermark_high": ("The depth at which writers pause.", lambda stage: stage.high),
    "watermark_low": ("The depth at which writers resume.", lambda stage: stage.low),
    "replicas": ("Replicas that are ready.", lambda stage: stage.replicas),
    "replicas_wanted": ("Replicas that the scaling rule asks for.", lambda stage: stage.wanted),
    "longest_running_seconds": ("Age of the oldest running call.", lambda stage: stage.longest),
}
_HISTOGRAMS = {
    tallies.HANDLER: ("handler_seconds", "Time in the handler, for each call."),
    tallies.WAIT: ("queue_wait_seconds", "Time in the queue, for each entry."),
}


class Metrics(Collector):
    def __init__(self, spaces: Sequence[SpaceStatus], *, complete: bool) -> None:
        self._complete = complete
        self._spaces = spaces
        self._stages = [
            ([s.name, p.name, stage.name], stage) for s in spaces for p in s.pipelines for stage in p.stages
        ]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tuplegrid_up", "1 if every space could be observed.", self._complete)
        yield from self._counters()
        for name, (description, value_of) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"tuplegrid_{name}", description, labels=_LABELS)
            for labels, stage in self._stages:
                if (value := value_of(stage)) is not None:
                    gauge.add_metric(labels, value)
            yield gauge
        yield from map(self._histogram, _HISTOGRAMS)
        stranded = GaugeMetricFamily(
            "tuplegrid_stranded", "Entries that no stage takes any longer.", labels=["space"]
        )
        for space in self._spaces:
            stranded.add_metric([space.name], sum(space.stranded.values()))
        yield stranded
        paused = GaugeMetricFamily("tuplegrid_paused", "1 if the pipeline is paused.", labels=_LABELS[:2])
        for space in self._spaces:
            for pipeline in space.pipelines:
                paused.add_metric([space.name, pipeline.name], pipeline.paused)
        yield paused

    def _counters(self) -> Iterator[Metric]:
        entries = CounterMetricFamily(
            "tuplegrid_entries", "Entries handled, by outcome.", labels=[*_LABELS, "outcome"]
        )
        held = CounterMetricFamily(
            "tuplegrid_held_back_seconds", "Replica time spent waiting for a full queue.", labels=_LABELS
        )
        for labels, stage in self._stages:
            held.add_metric(labels, stage.tallies.get(tallies.HELD_BACK_SECONDS, 0))
            for outcome in tallies.Outcome:
                entries.add_metric([*labels, outcome], stage.tallies.get(outcome, 0))
        yield from (entries, held)

    def _histogram(self, tally: str) -> Metric:
        name, description = _HISTOGRAMS[tally]
        histogram = HistogramMetricFamily(f"tuplegrid_{name}", description, labels=_LABELS)
        bounds = [*(str(float(bound)) for bound in tallies.BUCKETS), "+Inf"]
        for labels, stage in self._stages:
            counts = accumulate(
                stage.tallies.get(tallies.bucket(tally, index), 0) for index in range(len(bounds))
            )
            histogram.add_metric(
                labels, list(zip(bounds, counts, strict=True)), stage.tallies.get(tallies.seconds(tally), 0)
            )
        return histogram
