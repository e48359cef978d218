"""The faults. Each is a context manager, whose exit is the repair, and yields the workload that it hits."""

import random
import re
import time
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from chaos.history import EVERYONE
from chaos.network import CLIENTS
from support import until
from tuplegrid import Full, Space, Template
from tuplegrid_space.census import LEASE

CALM_SECONDS = 16
"""Between faults of servers, so that one cannot excuse a slow recovery from the one before."""


def _of_one(roles, harm):
    @contextmanager
    def fault(grid, chance):
        with grid.claim(roles, chance) as victim, harm(victim, grid, chance):
            yield victim.workload

    return fault


def _kill(victim, *_):
    return victim.dead()


def _freeze(victim, *_):
    return victim.frozen()


def _skew_clock(victim, _, chance):
    return victim.dead(CHAOS_CLOCK_OFFSET=chance.choice(["-60", "60"]))


@contextmanager
def _lose_replies(victim, grid, _):
    """Requests arrive and their replies do not. Then the connection is reset, so that they never will."""
    ports = ", ".join(map(str, until(victim.ports)))
    with grid.network.clients.filtering(incoming=f"tcp dport {{ {ports} }} tcp flags & rst == 0 drop"):
        time.sleep(0.3)
        with grid.network.clients.filtering(outgoing=f"tcp sport {{ {ports} }} reject with tcp reset"):
            yield


def _of_server(leader, harm):
    @contextmanager
    def fault(grid, chance):
        leading = until(lambda: next((server for server in grid.servers if server.leads()), None))
        victim = leading if leader else chance.choice([each for each in grid.servers if each is not leading])
        with victim.claimed, harm(victim, grid, chance):
            yield EVERYONE

    return fault


def _cut_from_peers(victim, grid, _):
    return victim.host.cut_from(server.host.address for server in grid.servers if server is not victim)


def _cut_from_all(victim, grid, _):
    return victim.host.cut_from([CLIENTS, *(server.host.address for server in grid.servers)])


def _of_all_servers(harm):
    @contextmanager
    def fault(grid, chance):
        with ExitStack() as stack:
            for server in grid.servers:
                stack.enter_context(server.claimed)
                stack.enter_context(harm(server, grid, chance))
            yield EVERYONE

    return fault


@contextmanager
def _fill_store(grid, _):
    """Another space on the same servers grows until it is refused, and is then drained and deleted."""
    with Space.connect("ballast", grid.url) as ballast:
        for size in (400_000, 10_000):
            with suppress(Full):
                while True:
                    ballast.write_many([{"fill": "x" * size}] * 4, kind="Ballast")
        yield EVERYONE
        while ballast.take_many(Template.of("Ballast"), limit=16):
            pass
        # Or else each restart would read its emptied blocks again, and that would pass for a leak.
        ballast.run_async(lambda space: space.store.bucket.destroy())


class Kind(NamedTuple):
    inflict: object
    weight: float
    longest: float
    """Most are far briefer."""


_CONNECTED = ("worker", "client")
OF_PROCESSES = {
    "kill a worker": Kind(_of_one(["worker"], _kill), 4, 1),
    "kill a client": Kind(_of_one(["client"], _kill), 2, 1),
    "kill the service": Kind(_of_one(["service"], _kill), 0.2, 1),
    "freeze a worker": Kind(_of_one(["worker"], _freeze), 4, LEASE + 4),
    "freeze a client": Kind(_of_one(["client"], _freeze), 3, LEASE + 4),
    "lose replies": Kind(_of_one(_CONNECTED, _lose_replies), 6, 4),
    "set a clock a minute off": Kind(_of_one(_CONNECTED, _skew_clock), 1, 1),
}
OF_SERVERS = {
    "kill the leader": Kind(_of_server(True, _kill), 2, 8),
    "freeze the leader": Kind(_of_server(True, _freeze), 2, 14),
    "cut the leader from its peers": Kind(_of_server(True, _cut_from_peers), 2, 14),
    "cut the leader from everyone": Kind(_of_server(True, _cut_from_all), 1, 14),
    "kill a follower": Kind(_of_server(False, _kill), 1, 8),
    "freeze a follower": Kind(_of_server(False, _freeze), 1, 14),
    "cut a follower from its peers": Kind(_of_server(False, _cut_from_peers), 1, 14),
    "cut all servers apart": Kind(_of_all_servers(_cut_from_peers), 1, 14),
    "restart all servers": Kind(_of_all_servers(_kill), 2, 2),
    "fill the store": Kind(_fill_store, 1, 4),
}
KINDS = OF_PROCESSES | OF_SERVERS


class Planned(NamedTuple):
    start: float
    name: str
    seconds: float
    seed: float


def plan(seed, count, seconds, only=""):
    """Faults of servers follow one another. Those of other processes come at any time, and make up the count."""
    chance, faults, start = random.Random(seed), [], 3.0

    def draw(kinds, start, skew):
        name = chance.choices(list(kinds), [kind.weight for kind in kinds.values()])[0]
        faults.append(
            Planned(start, name, 0.2 + kinds[name].longest * chance.random() ** skew, chance.random())
        )

    of_servers, of_processes = (
        {name: kind for name, kind in kinds.items() if re.search(only, name)}
        for kinds in (OF_SERVERS, OF_PROCESSES)
    )
    while of_servers and start < seconds and len(faults) < count:
        draw(of_servers, start, skew=1.5)
        start += faults[-1].seconds + CALM_SECONDS
    while of_processes and len(faults) < count:
        draw(of_processes, chance.uniform(0, seconds), skew=4)
    return sorted(faults)
