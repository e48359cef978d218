"""tuplegrid: an exactly-once task grid on a tuple space."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuplegrid_space.entry import Entry
from tuplegrid_space.errors import (
    Conflict,
    Full,
    Invalid,
    JobFailed,
    LeaseExpired,
    Missed,
    OutcomeUnknown,
    TaskFailed,
    TooLarge,
    TuplegridError,
    Unavailable,
)
from tuplegrid_space.template import Is, Template
from tuplegrid_worker.context import Context, Reject, Retry

if TYPE_CHECKING:
    from tuplegrid.executor import GridExecutor
    from tuplegrid_space.compute.async_dataset import AsyncDataset
    from tuplegrid_space.compute.dataset import Dataset
    from tuplegrid_space.dead import DeadLetter
    from tuplegrid_space.job import AsyncJob
    from tuplegrid_space.lease import AsyncLease
    from tuplegrid_space.listener import AsyncListener
    from tuplegrid_space.query import AsyncQuery, Query
    from tuplegrid_space.space import AsyncSpace
    from tuplegrid_space.structures.array import Array as Array  # not in __all__, since they need NumPy
    from tuplegrid_space.structures.array import Matrix as Matrix
    from tuplegrid_space.structures.barrier import AsyncBarrier
    from tuplegrid_space.structures.dictionary import AsyncDictionary
    from tuplegrid_space.structures.stream import DataStream
    from tuplegrid_space.structures.sync import Barrier, Dictionary
    from tuplegrid_space.sync import Job, Lease, Listener, Space, Transaction
    from tuplegrid_space.transaction import AsyncTransaction
else:
    # A module of handlers imports this package, and should not pay for a NATS client that it does not use.
    _LAZY = {
        "AsyncJob": "tuplegrid_space.job",
        "AsyncLease": "tuplegrid_space.lease",
        "AsyncListener": "tuplegrid_space.listener",
        "AsyncSpace": "tuplegrid_space.space",
        "AsyncTransaction": "tuplegrid_space.transaction",
        "GridExecutor": "tuplegrid.executor",
        "AsyncBarrier": "tuplegrid_space.structures.barrier",
        "AsyncDictionary": "tuplegrid_space.structures.dictionary",
        "DataStream": "tuplegrid_space.structures.stream",
        "AsyncDataset": "tuplegrid_space.compute.async_dataset",
        "Dataset": "tuplegrid_space.compute.dataset",
        **dict.fromkeys(["AsyncQuery", "Query"], "tuplegrid_space.query"),
        **dict.fromkeys(["Array", "Matrix"], "tuplegrid_space.structures.array"),
        **dict.fromkeys(["Barrier", "Dictionary"], "tuplegrid_space.structures.sync"),
        "DeadLetter": "tuplegrid_space.dead",
        **dict.fromkeys(["Job", "Lease", "Listener", "Space", "Transaction"], "tuplegrid_space.sync"),
    }

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'tuplegrid' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)


__all__ = [
    "AsyncBarrier",
    "AsyncDataset",
    "AsyncDictionary",
    "AsyncJob",
    "AsyncLease",
    "AsyncListener",
    "AsyncQuery",
    "AsyncSpace",
    "AsyncTransaction",
    "Barrier",
    "Conflict",
    "Context",
    "DataStream",
    "Dataset",
    "DeadLetter",
    "Dictionary",
    "Entry",
    "Full",
    "GridExecutor",
    "Invalid",
    "Is",
    "Job",
    "JobFailed",
    "Lease",
    "LeaseExpired",
    "Listener",
    "Missed",
    "OutcomeUnknown",
    "Query",
    "Reject",
    "Retry",
    "Space",
    "TaskFailed",
    "Template",
    "TooLarge",
    "Transaction",
    "TuplegridError",
    "Unavailable",
]
