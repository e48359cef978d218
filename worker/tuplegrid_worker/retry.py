"""When a failed entry is tried again."""

import random

from tuplegrid_worker.pipeline import RetryPolicy, to_seconds

_LONGEST_DELAY = 600.0


def next_delay(policy: RetryPolicy, attempts_made: int) -> float | None:
    """None when the attempts are used up. Jitter only adds, so the delays' sum is a promise."""
    if attempts_made >= policy.attempts:
        return None
    first = to_seconds(policy.backoff)
    return min(first * 2.0 ** min(attempts_made - 1, 64), max(first, _LONGEST_DELAY)) * random.uniform(
        1, 1.25
    )
