"""A master and its workers: is a number prime?

tuplegrid run pipeline.yaml &
TUPLEGRID_URL=$(cat .tuplegrid/primes/url) python primes.py 1000000000000037
"""

import math
import sys

from tuplegrid import Entry, Space

RANGES = 200


class Divisor(Entry):
    value: int


class Range(Entry):
    """A task that carries its own code."""

    number: int
    start: int
    stop: int

    def execute(self) -> Divisor | None:
        return next((Divisor(value=n) for n in range(self.start, self.stop) if self.number % n == 0), None)


def find_divisor(space: Space, number: int) -> int | None:
    end = math.isqrt(number) + 1
    step = end // RANGES + 1
    with space.transaction() as tx:
        job = tx.submit(
            "primes", [Range(number=number, start=n, stop=min(n + step, end)) for n in range(2, end, step)]
        )
    try:
        return next((divisor.value for divisor in job.results(Divisor)), None)
    finally:
        job.cancel()  # the first divisor settles it


if __name__ == "__main__":
    with Space.connect("primes") as space:
        for number in map(int, sys.argv[1:]):
            divisor = find_divisor(space, number)
            print(
                f"{number} is divisible by {divisor}"
                if divisor
                else f"{number} is {'prime' if number > 1 else 'not prime'}"
            )
