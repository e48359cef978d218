"""What happened in a run. Each process appends to a file of its own, so a kill loses nothing recorded."""

import time
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import NamedTuple

import msgspec

EVERYONE = "*"


class Event(msgspec.Struct, tag=True, kw_only=True):
    workload: str = EVERYONE
    at: float = msgspec.field(default_factory=time.monotonic)
    """All processes share this clock, and no fault touches it."""


class Offered(Event):
    """A client is about to submit the entries numbered 0 to `size` - 1."""

    job: str
    size: int


class Accepted(Event):
    """The first `count` are acknowledged. Unless `certain`, any of the others may have been stored too."""

    job: str
    count: int
    certain: bool = True


class Result(NamedTuple):
    n: int
    stamp: int
    """When the handler was called, in nanoseconds, which tells one call from another."""
    part: int = 0
    """Which of its entry's outputs this is."""
    count: int = 0
    """How many entries its key's state had counted, or its job's gather stage was given."""


class Read(Event):
    job: str
    reading: str
    """One pass over a job's results. A later pass may repeat what an interrupted one had not removed."""
    results: list[Result]


class Finished(Event):
    job: str


class Abandoned(Event):
    """An executor's calls end with their master."""

    job: str


class Attempted(Event):
    """A transfer is about to commit."""

    id: str
    versions: dict[int, int]
    """Of each account, as it was taken."""


class Concluded(Event):
    id: str
    committed: bool


class Audited(Event):
    accounts: list[tuple[int, int, int]]
    """The number, version and balance of each, at the end."""


class Counted(Event):
    counts: dict[int, int]
    """Each key's state, at the end."""


class Fault(Event):
    """Recorded at its repair."""

    name: str
    began: float


class Crashed(Event):
    """A process ended that no fault had ended."""

    name: str
    last_words: str


class Memory(Event):
    resident: dict[str, int]
    """The bytes of the largest process in each role."""


class Loaded(Event):
    """Recorded when the clients are told to start nothing more."""

    began: float


class LeftOver(Event):
    names: list[str]


class Recorder:
    def __init__(self, folder, name, workload=EVERYONE):
        self._file = (folder / f"{name}.history").open("ab", buffering=0)
        self._workload = workload

    def __call__(self, event_type, **fields):
        # The line break comes first, in case a kill cut the line before short.
        self._file.write(b"\n" + msgspec.json.encode(event_type(**{"workload": self._workload} | fields)))


def read_history(folder):
    """Each process's events in order, one process after another."""
    decode = msgspec.json.Decoder(reduce(or_, Event.__subclasses__())).decode
    for path in sorted(folder.glob("*.history")):
        with path.open("rb") as lines:
            for line in lines:
                with suppress(msgspec.DecodeError):
                    yield decode(line)
