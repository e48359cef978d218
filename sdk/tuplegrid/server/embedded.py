"""A private nats-server on loopback. It is restarted if it dies, and dies with this process."""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from tuplegrid.server.binary import find_server
from tuplegrid.server.state import StateFolder
from tuplegrid_space.errors import Unavailable
from tuplegrid_worker.tether import Tethered, describe_exit

log = logging.getLogger("tuplegrid")

_ANY_PORT = -1


def _room_in(folder: Path) -> int:
    """The server's own default leaves out what is stored already, so a restart could find it overfull."""
    stored = sum(block.stat().st_size for block in folder.rglob("*.blk"))
    return stored + shutil.disk_usage(folder).free * 3 // 4


class EmbeddedServer:
    def __init__(self, state: StateFolder, capacity: int | None = None) -> None:
        """`capacity` is in bytes. By default it is what the store holds, and most of the free disk."""
        self._state = state
        self._capacity = capacity
        self._closing = False
        self._changing = threading.Lock()

    def __enter__(self) -> Self:
        self._binary = find_server()
        self._password = self._state.secret("password")
        # Clients of an earlier server on this folder find the new one at the same address, if it is free.
        earlier_port = urlsplit(self._state.read("url") or "").port
        try:
            self._start(earlier_port or _ANY_PORT)
        except Unavailable:
            self._start(_ANY_PORT)
        self.url = f"nats://tuplegrid:{self._password}@127.0.0.1:{self._port}"
        self._state.write("url", self.url)
        self._keeper = threading.Thread(target=self._keep_running, daemon=True)
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changing:
            self._closing = True
            self.child.process.terminate()
        self._keeper.join(10)
        self.child.kill()
        self._keeper.join()

    def _start(self, port: int) -> None:
        folder = self._state.path
        capacity = self._capacity or _room_in(folder)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        config = {
            "host": "127.0.0.1",
            "port": port,
            "ports_file_dir": ".",
            "jetstream": {
                "store_dir": ".",
                "sync_interval": "always",
                "max_file": 2 * capacity,
                "max_mem": memory,
            },
            # Clients can see an account's limits, and keep clear of them. The server's own lie beyond.
            "accounts": {
                "tuplegrid": {
                    "users": [{"user": "tuplegrid", "password": self._password}],
                    "jetstream": {"max_file": capacity, "max_mem": memory // 2},
                }
            },
        }
        self._state.write("nats.conf", json.dumps(config, indent=2))
        for stale in folder.glob("*.ports"):
            stale.unlink()
        with (folder / "nats.log").open("w") as output:
            # It inherits the lock, so that no other server can open the store until this one is gone.
            command = [self._binary, "--config", "nats.conf"]
            self.child = Tethered(
                command, cwd=folder, stdout=output, stderr=subprocess.STDOUT, pass_fds=[self._state.lock]
            )
        while self.child.process.poll() is None:
            with suppress(StopIteration, ValueError, KeyError):  # the file appears when the server is ready
                self._port = (
                    urlsplit(json.loads(next(folder.glob("*.ports")).read_text())["nats"][0]).port or port
                )
                return
            time.sleep(0.005)
        status, said = self.child.wait(), (folder / "nats.log").read_text(errors="replace").splitlines()
        raise Unavailable(
            f"nats-server {describe_exit(status)} as it started: {said[-1] if said else 'it said nothing'}"
        )

    def _keep_running(self) -> None:
        while True:
            status = self.child.wait()
            with self._changing:
                if self._closing:
                    return
                log.warning("nats-server %s; starting it again", describe_exit(status))
                try:
                    self._start(self._port)
                    continue
                except Unavailable as error:
                    log.warning("%s", error)
            time.sleep(1)
