"""One process of a run, which faults can kill or freeze."""

import os
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil

from chaos.history import EVERYONE
from tuplegrid_worker.tether import Tethered


class Member:
    def __init__(self, role, name, command, folder, env=None, workload=EVERYONE):
        self.role, self.name, self.workload = role, name, workload
        self.log = folder / f"{name}.log"
        self.claimed = threading.Lock()
        """Held by the fault that has this process, which is otherwise restarted if it ends."""
        self._command, self._env = command, env or {}

    def start(self, **env):
        with self.log.open("a") as log:
            env = os.environ | self._env | env
            self._child = Tethered(self._command, env=env, stdout=log, stderr=subprocess.STDOUT)

    def kill(self):
        self._child.kill()
        self._child.wait()

    def terminate(self):
        self._child.process.terminate()

    @property
    def status(self):
        return self._child.process.poll()

    @contextmanager
    def dead(self, **env_afterwards):
        self.kill()
        yield
        self.start(**env_afterwards)

    @contextmanager
    def frozen(self):
        self._child.process.send_signal(signal.SIGSTOP)
        yield
        self._child.process.send_signal(signal.SIGCONT)

    def ports(self):
        """This end of each of its connections."""
        with suppress(psutil.Error):
            return [each.laddr.port for each in self._process().net_connections("tcp") if each.raddr]
        return []

    def resident_bytes(self):
        with suppress(psutil.Error):
            process = self._process()
            return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
        return 0

    def _process(self):
        return psutil.Process(self._child.process.pid)
