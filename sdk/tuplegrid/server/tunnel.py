"""Reaches a cluster's NATS from outside, with the user's own kubectl and rights."""

from __future__ import annotations

import base64
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tuplegrid_space.address import Address
from tuplegrid_space.errors import Invalid, Unavailable
from tuplegrid_worker.tether import Tethered

SCHEME = "k8s://"


@contextmanager
def tunnel(address: str) -> Iterator[str]:
    """For k8s://NAMESPACE/RELEASE, yields a URL on loopback. The release is `tuplegrid` unless named."""
    if not (named := re.fullmatch(rf"{SCHEME}([a-z0-9][a-z0-9-]*)(?:/([a-z0-9][a-z0-9-]*)?)?", address)):
        raise Invalid(f"name a cluster's tuplegrid as {SCHEME}NAMESPACE/RELEASE")
    kubectl, release = ["kubectl", f"--namespace={named[1]}"], named[2] or "tuplegrid"
    try:
        command = [*kubectl, "get", "secret", f"{release}-client", "--output=jsonpath={.data.url}"]
        url = base64.b64decode(
            subprocess.run(command, capture_output=True, text=True, check=True).stdout
        ).decode()
    except FileNotFoundError:
        raise Unavailable(f"{address} needs kubectl on PATH") from None
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"cannot reach {address}: {error.stderr.strip()}") from None
    if Address.parse(url).servers != [f"nats://{release}-nats.{named[1]}.svc:4222"]:
        yield url  # the chart was given an external NATS
        return
    forward = _PortForward([*kubectl, "port-forward", f"service/{release}-nats"])
    try:
        yield f"{url.rpartition('@')[0]}@127.0.0.1:{forward.port}"
    finally:
        forward.close()


class _PortForward:
    """kubectl exits when the pod that it chose goes, so it is started again on the same port."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._closed = threading.Event()
        said = self._start("")
        if not (listening := re.search(r"127\.0\.0\.1:(\d+)", said)):
            self.close()
            raise Unavailable(f"kubectl cannot forward a port to NATS: {said.strip()}")
        self.port = listening[1]
        threading.Thread(target=self._keep_running, daemon=True).start()

    def _start(self, port: str) -> str:
        self._child = Tethered(
            [*self._command, f"{port}:4222"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert self._child.process.stdout
        return str(self._child.process.stdout.readline())

    def _keep_running(self) -> None:
        while True:
            self._child.process.communicate()
            self._child.wait()
            if self._closed.wait(0.5):
                return
            self._start(self.port)

    def close(self) -> None:
        self._closed.set()
        self._child.kill()
