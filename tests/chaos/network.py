"""A bridge in the run's own network namespace, and a further namespace on it for each server."""

import itertools
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support import until
from tuplegrid_worker.tether import Tethered

CLIENTS = "10.77.0.254"
_tables = itertools.count()


class Host:
    """A network namespace. It has no name, so it goes when its processes do."""

    def __init__(self, address, pid):
        self.address = address
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]

    def run(self, program, script):
        subprocess.run([*self.enter, *program.split()], input=script, text=True, check=True)

    def ip(self, *commands):
        self.run("ip -batch -", "\n".join(commands))

    @contextmanager
    def filtering(self, incoming="", outgoing=""):
        """Each use has its own nftables table, so that faults can overlap."""
        table = f"table ip fault{next(_tables)}"
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {rules}\n}}"
            for hook, rules in [("input", incoming), ("output", outgoing)]
        ]
        self.run("nft -f -", "\n".join([f"{table} {{", *chains, "}"]))
        try:
            yield
        finally:
            self.run("nft -f -", f"delete {table}")

    def cut_from(self, addresses):
        listed = ", ".join(addresses)
        return self.filtering(f"ip saddr {{ {listed} }} drop", f"ip daddr {{ {listed} }} drop")


class Network:
    def __init__(self, hosts):
        self.clients = Host(CLIENTS, os.getpid())
        self.clients.ip(
            "link set lo up", "link add hub type bridge", f"addr add {CLIENTS}/24 dev hub", "link set hub up"
        )
        self._holders = [Tethered(["unshare", "--net", "sleep", "infinity"]) for _ in range(hosts)]
        self.hosts = [self._plug_in(n, holder.process.pid) for n, holder in enumerate(self._holders, 1)]

    def _plug_in(self, number, pid):
        until(lambda: _namespace_of(pid) != _namespace_of("self"))
        host = Host(f"10.77.0.{number}", pid)
        self.clients.ip(
            f"link add port{number} type veth peer name eth0 netns {pid}",
            f"link set port{number} master hub up",
        )
        host.ip("link set lo up", f"addr add {host.address}/24 dev eth0", "link set eth0 up")
        return host


def _namespace_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()
