"""The load, and what must hold for each part of it."""

from typing import NamedTuple

from chaos.stages import PARTS

SPACE = "chaos"
KEYS = 8
"""An entry's `key` is its number modulo this."""
ACCOUNTS, OPENING_BALANCE = 24, 1000
TRANSFERS, EXECUTOR, GATHER, STATE = "transfers", "executor", "gather", "state"


class Workload(NamedTuple):
    stages: list[dict]
    size: int = 0
    """Entries in a job. One job starts every second or so."""
    replicas: int = 1
    """Of the first stage."""
    parts: int = 1
    """Results for each entry."""
    fill: int = 0
    """Bytes of padding in each entry."""
    unpacked: bool = False
    ordered: bool = False


def _stage(handler, **options):
    return {"handler": f"chaos.stages:{handler}", **options}


BULK = "packed"
"""Its jobs are as large as the run's number of entries calls for."""

WORKLOADS = {
    BULK: Workload([_stage("stamp", watermarks={"high": 25_000}), _stage("stamp")], replicas=2),
    "unpacked": Workload(
        [_stage("linger", concurrency=4, take={"kind": "Single"})], size=20, replicas=2, unpacked=True
    ),
    "fan-out": Workload([_stage("spread"), _stage("stamp")], size=50, parts=PARTS),
    "ordered": Workload([_stage("stamp", orderBy="key", concurrency=4)], size=16, replicas=2, ordered=True),
    STATE: Workload([_stage("count", stateBy="key", concurrency=4)], size=16, replicas=2, ordered=True),
    GATHER: Workload(
        [_stage("stamp"), _stage("count_all", gather={}), _stage("stamp_all", gather={"by": "key"})], size=300
    ),
    "large": Workload([_stage("stamp")], size=1, fill=600_000),
    EXECUTOR: Workload([{"execute": {}}], size=50),
    TRANSFERS: Workload([]),
}
