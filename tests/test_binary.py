"""Finding and fetching nats-server."""

import hashlib
import io
import subprocess
import tarfile
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tuplegrid import Unavailable
from tuplegrid.server import binary


def script(version):
    return f"#!/bin/sh\necho nats-server: v{version}\n".encode()


class Releases(BaseHTTPRequestHandler):
    def do_GET(self):
        name, site = self.path.rpartition("/")[2], self.server
        site.requests.append(self.path)
        if name == "SHA256SUMS":
            body = site.sums.encode()
        else:
            with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
                member = tarfile.TarInfo(f"{name.removesuffix('.tar.gz')}/nats-server")
                member.size = len(script("2.15.1"))
                archive.addfile(member, io.BytesIO(script("2.15.1")))
            body = buffer.getvalue()
            site.sums = f"{'0' * 64}  other.zip\n{hashlib.sha256(body + site.damage).hexdigest()}  {name}\n"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """A machine that is not Debian, with an old server on its PATH, and a mock of the NATS project's releases."""
    site = HTTPServer(("127.0.0.1", 0), Releases)
    site.requests, site.damage = [], b""
    threading.Thread(target=site.serve_forever, daemon=True).start()
    (tmp_path / "nats-server").write_bytes(script("2.9.10"))
    (tmp_path / "nats-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(binary.VARIABLE, raising=False)
    monkeypatch.setattr(binary, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(binary, "_is_debian", lambda: False)
    monkeypatch.setattr(
        binary, "from_release", partial(binary.from_release, releases=f"http://127.0.0.1:{site.server_port}")
    )
    yield site
    site.shutdown()


def test_a_release_is_fetched_once_and_that_is_said(releases, caplog):
    assert binary.find_server() == binary.find_server()
    assert subprocess.check_output([binary.find_server()]) == b"nats-server: v2.15.1\n"
    assert len(releases.requests) == 2
    assert releases.requests[0].startswith("/v2.15.1/nats-server-v2.15.1-")
    (said,) = caplog.messages
    assert "is version 2.9.10, and tuplegrid needs 2.15.1 or later; fetching" in said


def test_a_release_that_fails_its_checksum_is_not_kept(releases, tmp_path):
    releases.damage = b"!"
    with pytest.raises(Unavailable, match="does not match its published checksum"):
        binary.find_server()
    assert not list((tmp_path / "cache").iterdir())


def test_a_named_server_is_used_if_new_enough_and_refused_if_not(releases, tmp_path, monkeypatch):
    monkeypatch.setenv(binary.VARIABLE, str(tmp_path / "nats-server"))
    with pytest.raises(Unavailable, match=r"version 2\.9\.10, and tuplegrid needs 2\.15\.1"):
        binary.find_server()
    (tmp_path / "nats-server").write_bytes(script("2.16.0"))
    assert binary.find_server() == str(tmp_path / "nats-server")
    assert not releases.requests
