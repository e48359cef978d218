"""The Pipeline resource. This one model gives the local checks, the CRD's schema and the reference page."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tuplegrid_space.keys import SPACE_NAME

GROUP, VERSION = "tuplegrid.dev", "v1alpha1"

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
DURATION_PATTERN = r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"
NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"

Duration = Annotated[str, Meta(pattern=DURATION_PATTERN, max_length=24)]
Name = Annotated[str, Meta(pattern=NAME_PATTERN, max_length=63)]
KindName = Annotated[str, Meta(min_length=1, max_length=200)]
Image = Annotated[str, Meta(pattern=r"^\S+$", max_length=512)]
Reference = Annotated[str, Meta(pattern=r"^[^\s:/]+:[^\s:]+$", max_length=256)]
FieldName = Annotated[str, Meta(min_length=1)]
Free = dict[str, Any]


def to_seconds(duration: str) -> float:
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(r"([0-9.]+)(ms|s|m|h)", duration))


def to_per_second(rate: str) -> float:
    amount, _, unit = rate.partition("/")
    return float(amount) / _UNITS[unit]


def doc(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


class _Model(Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    pass


class Take(_Model):
    kind: Annotated[
        KindName | None, doc("The kind of entry to take, such as Document. Its subtypes match too.")
    ] = None
    from_: Annotated[
        list[Name],
        doc("In place of a kind, the stages whose outputs to take, such as [read].", max_length=64),
    ] = field(default_factory=list, name="from")
    where: Annotated[
        Free,
        doc("For each field a value, such as {status: new}, or tests: eq, ne, lt, le, gt, ge, in, like."),
    ] = {}


class Write(_Model):
    kind: Annotated[KindName | None, doc("The kind of every output, such as Page.")] = None
    set: Annotated[Free, doc("Fields to set on every output, such as {status: done}.")] = {}
    broadcast: Annotated[
        bool, doc("If true, each stage that takes from this one gets every output. Otherwise they compete.")
    ] = False


class Gather(_Model):
    by: Annotated[
        FieldName | None, doc("A field's name. The handler is called once for each of its values.")
    ] = None
    on_dead: Annotated[
        Literal["fail", "skip"],
        doc("If the job has dead letters upstream: fail, to become one too, or skip, to go on without them."),
    ] = "fail"


class Nested(_Model):
    name: Annotated[Name, doc("The other Pipeline's name. On Kubernetes, it is in the same namespace.")]
    file: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        doc("Not on Kubernetes: its file, relative to this one. By default this file, or else NAME.yaml."),
    ] = None


class Watermarks(_Model):
    high: Annotated[int, doc("Writers pause when the queue holds this many entries, 1 or more.", ge=1)] = (
        10_000
    )
    low: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        doc("They resume when it is down to this many, from 0 up to high. By default, half of high."),
    ] = None

    @property
    def resume_at(self) -> int:
        return self.high // 2 if self.low is None else self.low


class RetryPolicy(_Model):
    attempts: Annotated[
        int, doc("How often to try an entry, 1 or more. The defaults outlast a 2-minute outage.", ge=1)
    ] = 8
    backoff: Annotated[
        Duration, doc("The first delay, such as 500ms or 1m. It doubles, with jitter, up to 10 minutes.")
    ] = "1s"


class Scale(_Model):
    min: Annotated[int, doc("The fewest replicas, from 0 up to max.", ge=0, le=10_000)] = 0
    max: Annotated[int, doc("The most replicas, 1 or more.", ge=1, le=10_000)] = 10
    idle: Annotated[Duration, doc("How long spare replicas stay, such as 60s or 5m.")] = "60s"
    external: Annotated[
        bool, doc("Kubernetes only: leave the Deployment's replica count to an HPA or KEDA. true or false.")
    ] = False


class Execute(_Model):
    memory: Annotated[
        str,
        doc(
            "The most that one slot may allocate, such as 512Mi or 4Gi.",
            pattern=r"^[1-9][0-9]*[MG]i$",
            max_length=9,
        ),
    ] = "4Gi"


class Stage(_Model):
    name: Annotated[Name, doc("Up to 63 lower-case letters, digits and '-'; unique in the pipeline.")]
    handler: Annotated[Reference | None, doc("The function to call, as module:function.")] = None
    chain: Annotated[
        Annotated[list[Reference], Meta(min_length=1, max_length=64)] | None,
        doc("In place of a handler, a list such as [mod:a, mod:b], which stream into each other."),
    ] = None
    pipeline: Annotated[
        Nested | None,
        doc(
            "In place of a handler, another Pipeline, such as {name: other}. `params` then replaces its spec.params."
        ),
    ] = None
    command: Annotated[
        Annotated[list[str], Meta(min_length=1)] | None,
        doc(
            "In place of a handler, a program and its arguments. It exchanges JSON lines on stdin and stdout."
        ),
    ] = None
    execute: Annotated[
        Execute | None,
        doc(
            "In place of a handler, run whatever code executors and datasets submit. `timeout` is then 1h by default."
        ),
    ] = None
    take: Annotated[Take | None, doc("The entries to process. By default, what the stage before writes.")] = (
        None
    )
    write: Annotated[Write | None, doc("The kind and the fixed fields of the outputs.")] = None
    params: Annotated[Free, doc("Any values, which the handler gets as context.params.")] = {}
    concurrency: Annotated[int, doc("Entries at once in one replica, from 1 to 1000.", ge=1, le=1000)] = 1
    batch: Annotated[
        Annotated[int, Meta(ge=1, le=10_000)] | None,
        doc("The handler takes a list of up to this many entries of one job, from 1 to 10000."),
    ] = None
    order_by: Annotated[
        FieldName | None,
        doc("A field's name. Entries that share its value run one at a time, in the order written."),
    ] = None
    state_by: Annotated[
        FieldName | None, doc("As orderBy, and each value has a context.state, which commits with the entry.")
    ] = None
    gather: Annotated[
        Gather | None,
        doc(
            "Such as {} or {by: city}: once a job has nothing left upstream, the handler gets all its entries."
        ),
    ] = None
    timeout: Annotated[
        Duration | None, doc("Stop and fail a call after this long, such as 30s or 1h30m.")
    ] = None
    retry: Annotated[RetryPolicy, doc("What to do when the handler fails.")] = field(
        default_factory=RetryPolicy
    )
    rate_limit: Annotated[
        Annotated[str, Meta(pattern=r"^[1-9][0-9]*/(s|m|h)$", max_length=16)] | None,
        doc("The most entries to start over all replicas, such as 100/s, 30/m or 500/h."),
    ] = None
    watermarks: Annotated[Watermarks | None, doc("Replaces the pipeline's watermarks for this queue.")] = None
    scale: Annotated[Scale, doc("Bounds for the number of replicas.")] = field(default_factory=Scale)
    image: Annotated[Image | None, doc("Kubernetes only: replaces the pipeline's image.")] = None
    env: Annotated[list[Free], doc("As in a container: a list of {name: NAME, value: text}.")] = []
    env_from: Annotated[list[Free], doc("Kubernetes only: as in a container.")] = []
    resources: Annotated[Free, doc("Kubernetes only: as in a container.")] = {}
    pod_template: Annotated[
        Free, doc("Kubernetes only: merged over the pod's template. The container is named worker.")
    ] = {}

    @property
    def broadcasts(self) -> bool:
        return bool(self.write and self.write.broadcast)


class Spec(_Model):
    stages: Annotated[list[Stage], doc("From 1 to 64 stages. Input goes to the first.", min_length=1)]
    space: Annotated[
        Annotated[str, Meta(pattern=SPACE_NAME, max_length=128)] | None,
        doc(
            "Letters, digits, '-' and '_'; by default the pipeline's name. Pipelines in one space share its entries."
        ),
    ] = None
    image: Annotated[Image | None, doc("Kubernetes only: an image with tuplegrid and the handlers.")] = None
    params: Annotated[Free, doc("Values for every stage's context.params, unless the stage sets them.")] = {}
    paused: Annotated[bool, doc("If true, workers finish what they have and stop. Entries wait.")] = False
    watermarks: Annotated[Watermarks, doc("For every stage's queue, in entries waiting plus running.")] = (
        field(default_factory=Watermarks)
    )


class Metadata(Struct):
    name: Annotated[Name, doc("Up to 63 lower-case letters, digits and '-'.")]


class Pipeline(_Model):
    api_version: Annotated[
        Literal["tuplegrid.dev/v1alpha1"], doc("Write: apiVersion: tuplegrid.dev/v1alpha1")
    ]
    kind: Annotated[Literal["Pipeline"], doc("Write: kind: Pipeline")]
    metadata: Annotated[Metadata, doc("Holds the pipeline's name.")]
    spec: Annotated[Spec, doc("Holds the stages.")]
    status: Free = {}

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def space(self) -> str:
        return self.spec.space or self.name
