"""Finds a nats-server that is new enough, and fetches one into the user's cache if there is none."""

from __future__ import annotations

import hashlib
import io
import logging
import os
import platform
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from tuplegrid_space.errors import Unavailable
from tuplegrid_space.link import OLDEST_SERVER, too_old

log = logging.getLogger("tuplegrid")

VARIABLE = "TUPLEGRID_NATS_SERVER"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm7", "i686": "386"}


def find_server() -> str:
    if named := os.environ.get(VARIABLE):
        if problem := _problem_with(named):
            raise Unavailable(f"{VARIABLE} names {named}, which {problem}")
        return named
    on_path, cached = shutil.which("nats-server"), user_cache_path("tuplegrid") / "nats-server"
    problem = on_path and _problem_with(on_path)
    if on_path and not problem:
        return on_path
    if _problem_with(str(cached)):
        log.warning(
            "%s; fetching one into %s, once",
            f"{on_path} {problem}" if on_path else "no nats-server is installed",
            cached.parent,
        )
        _fetch(cached)
    return str(cached)


def _problem_with(binary: str) -> str | None:
    try:
        answer = subprocess.run([binary, "--version"], capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        return f"cannot be run: {error}"
    return too_old(answer.stdout.strip().removeprefix("nats-server: v"))


def _fetch(target: Path) -> None:
    advice = f"install nats-server yourself, and put it on PATH or in {VARIABLE}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            binary = from_debian(Path(folder)) if _is_debian() else from_release(Path(folder))
            if problem := _problem_with(str(binary)):
                raise Unavailable(f"the nats-server that was fetched {problem}; {advice}")
            binary.replace(target)
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"cannot fetch nats-server: {error.stderr.strip()}; {advice}") from None
    except (OSError, ValueError, tarfile.TarError) as error:
        raise Unavailable(f"cannot fetch nats-server: {error}; {advice}") from None


def _is_debian() -> bool:
    with suppress(OSError):
        return platform.freedesktop_os_release()["ID"] == "debian"
    return False


def from_debian(folder: Path) -> Path:
    """Stable's build is too old; unstable's needs only libc. This needs no root, and changes no apt setting."""

    def run(*command: str) -> str:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout

    known = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirror = next(
        (uri for uri in known if uri.endswith(("/debian/", "/debian.list/"))), "http://deb.debian.org/debian/"
    )
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "sources.list").write_text(
        f"deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} sid main\n"
    )
    private = [
        f"-oDir::Etc::sourcelist={folder}/sources.list",
        "-oDir::Etc::sourceparts=/dev/null",
        f"-oDir::State::lists={folder}/lists",
        f"-oDir::Cache={folder}",
        "-oAPT::Sandbox::User=root",  # apt's own user could not write to this folder
        "-oAcquire::Languages=none",
    ]
    run("apt-get", "-qq", *private, "update")
    run("apt-get", "-qq", *private, "download", "nats-server/sid")
    run("dpkg-deb", "--extract", str(next(folder.glob("nats-server_*.deb"))), "root")
    return folder / "root/usr/sbin/nats-server"


def from_release(folder: Path, releases: str = RELEASES) -> Path:
    """The NATS project's own build, checked against its published checksums."""
    version, machine = "v" + ".".join(map(str, OLDEST_SERVER)), platform.machine()
    name = f"nats-server-{version}-{platform.system().lower()}-{_ARCHITECTURES.get(machine, machine)}"

    def download(file: str) -> bytes:
        with urllib.request.urlopen(f"{releases}/{version}/{file}", timeout=60) as response:
            return bytes(response.read())

    archive = download(f"{name}.tar.gz")
    checksums = [line.split() for line in download("SHA256SUMS").decode().splitlines()]
    if [hashlib.sha256(archive).hexdigest(), f"{name}.tar.gz"] not in checksums:
        raise ValueError(f"{name}.tar.gz does not match its published checksum")
    with tarfile.open(fileobj=io.BytesIO(archive)) as contents:
        member = contents.extractfile(f"{name}/nats-server")
        assert member
        (binary := folder / "nats-server").write_bytes(member.read())
    binary.chmod(0o755)
    return binary
