"""Lengths of time as callers give them."""

import math
import time
from datetime import timedelta

from tuplegrid_space.errors import Invalid

Duration = float | timedelta


def seconds(duration: Duration, what: str) -> float:
    amount = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(amount, int | float) or not 0 <= amount < 1e10:
        raise Invalid(f"{what} must be a timedelta or a number of seconds, zero or more, not {duration!r}")
    return amount


def lease_seconds(lease: Duration | None) -> float | None:
    length = None if lease is None else seconds(lease, "lease")
    if length == 0:
        raise Invalid("a lease of 0 would remove the entry at once; one with no lease stays for ever")
    return length


def deadline_of(timeout: Duration | None) -> float:
    return math.inf if timeout is None else time.monotonic() + seconds(timeout, "timeout")
