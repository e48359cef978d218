"""20,000 no-op submit calls on two workers, beside Ray and Dask.

Both listen on every interface, so `make bench` runs this in a network namespace with only loopback.
"""

import logging
import os

from harness import ROUNDS, report, timed

from tuplegrid import GridExecutor
from tuplegrid.testing import local_grid

CALLS = 20_000


def nothing(n):
    return n


def rate(name, run):
    """`run` submits that many calls one by one, and returns their results."""
    assert run(500) == list(range(500))
    return report(name, *(CALLS / timed(run, CALLS) for _ in range(ROUNDS)), unit="calls/s")


def with_ray():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    with ray.init(
        num_cpus=2, include_dashboard=False, logging_level=logging.ERROR, _node_ip_address="127.0.0.1"
    ):
        task = ray.remote(nothing)
        return rate("ray", lambda count: ray.get([task.remote(n) for n in range(count)]))


def with_dask():
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, dashboard_address=None, silence_logs=logging.ERROR
    ) as client:
        return rate(
            "dask", lambda count: client.gather([client.submit(nothing, n, pure=False) for n in range(count)])
        )


def with_tuplegrid():
    with local_grid(2) as space, GridExecutor(space) as pool:
        return rate(
            "tuplegrid", lambda count: [f.result() for f in [pool.submit(nothing, n) for n in range(count)]]
        )


if __name__ == "__main__":
    report("    against the faster peer", with_tuplegrid() / max(with_ray(), with_dask()), unit="x")
