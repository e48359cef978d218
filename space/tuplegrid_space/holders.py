"""Who holds a lock, as the mark in its key. A holder lives by a client's heartbeat, or until a set time."""

import math

WORKER_HOLD = "worker"
_TIMED = "until-"


def holder_id(client: str, hold: object) -> str:
    return f"{client}-{hold}"


def hold_of(holder: str) -> str:
    """A handler's transaction is `<client>-<hold>-<id>`, and lives by the hold of its process."""
    return "-".join(holder.split("-")[:2])


def timed_holder(deadline: float, id: str) -> str:
    """For a client that keeps no connection."""
    return f"{_TIMED}{math.ceil(deadline * 1000)}-{id}"


def is_timed(holder: str) -> bool:
    return holder.startswith(_TIMED)


def deadline_of_hold(holder: str) -> float:
    return int(holder.split("-")[1]) / 1000
