"""All the processes of a run: servers, the space service, workers and clients."""

import os
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress

import msgspec

from chaos.history import Crashed, Memory
from chaos.member import Member
from chaos.network import Network
from chaos.servers import Server
from chaos.workloads import SPACE, TRANSFERS, WORKLOADS
from support import TESTS, document, store_of, until
from tuplegrid import Space, Unavailable
from tuplegrid_worker.plan import assignments, route
from tuplegrid_worker.validation import to_pipeline


class Grid:
    def __init__(self, folder, record, env):
        self.network = Network(hosts=3)
        self.servers = [Server(host, self.network.hosts, folder) for host in self.network.hosts]
        self.url = ",".join(server.url for server in self.servers)
        self.members = list(self.servers)
        self._folder, self._record = folder, record
        self._env = env | {
            "TUPLEGRID_URL": self.url,
            "TUPLEGRID_TOKEN": "chaos",
            "CHAOS_FOLDER": str(folder),
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{TESTS / 'chaos/site'}",
        }
        self._closing = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)

    def __enter__(self):
        for server in self.servers:
            server.start()
        self.space = until(self._connect, every=0.2)
        self._supervisor.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._supervisor.join()
        self.space.close()
        for member in self.members:
            member.kill()

    def _connect(self):
        with suppress(Unavailable):
            return Space.connect(SPACE, self.url)

    def start_load(self):
        self._add("service", "service", ["chaos.service"])
        for name, workload in WORKLOADS.items():
            if workload.stages:
                self._deploy(to_pipeline(document(workload.stages, name, space=SPACE)), workload.replicas)
        for name in WORKLOADS:
            for client in [f"{name}-client{n}" for n in range(2 if name == TRANSFERS else 1)]:
                self._add("client", client, ["chaos.client", client, name], workload=name)

    def _deploy(self, pipeline, replicas):
        self.space._run(
            store_of(self.space).update_catalog(lambda old: old.with_route(pipeline.name, route(pipeline)))
        )
        first, *rest = assignments(pipeline)
        for number, stage in enumerate([first] * replicas + rest):
            name = f"{pipeline.name}-worker{number}"
            env = {"TUPLEGRID_STAGE": msgspec.json.encode(stage).decode(), "TUPLEGRID_REPLICA": name}
            self._add("worker", name, ["tuplegrid_worker"], env, workload=pipeline.name)

    def _add(self, role, name, module, env=None, **options):
        command = [sys.executable, "-m", *module]
        member = Member(role, name, command, self._folder, self._env | (env or {}), **options)
        member.start()
        self.members.append(member)

    def having(self, *roles):
        return [member for member in self.members if member.role in roles]

    @contextmanager
    def claim(self, roles, chance):
        """A running process that no other fault has."""
        members = self.having(*roles)
        chance.shuffle(members)
        victim = until(
            lambda: next((m for m in members if m.status is None and m.claimed.acquire(False)), None)
        )
        try:
            yield victim
        finally:
            victim.claimed.release()

    def stop(self, role, timeout):
        """Ask them to finish, and wait until they have or the time is up."""
        members = self.having(role)
        for member in members:
            until(lambda member=member: member.ports())  # by then it handles the signal
            member.claimed.acquire()
            member.terminate()
        with suppress(AssertionError):
            until(lambda: all(member.status is not None for member in members), timeout, every=0.1)
        for member in members:
            if member.status != 0:
                self._record_crash(member)
            member.kill()

    def sample_memory(self):
        resident = defaultdict(int)
        for member in self.members:
            resident[member.role] = max(resident[member.role], member.resident_bytes())
        self._record(Memory, resident=resident)

    def _supervise(self):
        while not self._closing.wait(0.2):
            for member in self.members:
                if member.status is not None and member.claimed.acquire(blocking=False):
                    if member.status is not None:
                        self._record_crash(member)
                        member.kill()
                        member.start()
                    member.claimed.release()

    def _record_crash(self, member):
        said = [line for line in member.log.read_text().splitlines() if line.strip(" +-|")][-1:]
        last_words = (
            "it did not stop" if member.status is None else f"status {member.status}: {''.join(said)}"
        )
        self._record(Crashed, workload=member.workload, name=member.name, last_words=last_words)
