"""Credentials appear in no log, status, error, traceback, repr or process list."""

import base64
import json
import logging
import os
import signal
import socket
import traceback
from contextlib import suppress
from urllib.parse import quote, urlsplit

import psutil
import pytest

from support import Service, document, until
from tuplegrid import Invalid, Space, TuplegridError
from tuplegrid.server.binary import find_server
from tuplegrid_operator.cluster.api import Picture
from tuplegrid_operator.cluster.manifests import Settings
from tuplegrid_operator.cluster.reconciler import Reconciler
from tuplegrid_space.address import Address
from tuplegrid_worker.tether import Tethered

SECRET = "hunter2"
ODD = "@:/?#,[]% \"'\\$é℀"


@pytest.fixture
def host(url):
    return url.rpartition("@")[2]


@pytest.mark.parametrize(
    "template",
    [
        "nats://user:{secret}@{host}",
        "nats://{secret}@{host}",
        "nats://:{secret}@{host}",
        "user:{secret}@{host}",
        "tls://user:{secret}@{host}",
        "http://user:{secret}@{host}",
        "nats://user:{secret}",
        "nats://user:{secret}@{host}?password={secret}",
        "nats://user:{secret}@{host}?creds=missing",
        "nats://user:{secret}@{host}?ca=missing",
        "nats://user:{secret}@{host},nats://user:{secret}@{host}",
        "nats://user:{secret}@{host} nats://user:{secret}@{host}",
        *(f"nats://user:{{secret}}{odd}{{secret}}@{{host}}" for odd in ODD),
    ],
)
def test_a_failed_connection_shows_none(template, host, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(TuplegridError) as failure:
        Space.connect("any", template.format(secret=SECRET, host=host))
    assert SECRET not in "".join(traceback.format_exception(failure.value)) + caplog.text


@pytest.mark.parametrize("login", [f"{SECRET},more", f"{SECRET}:123,more", f"user:a@{SECRET},more"])
def test_what_comes_before_a_comma_is_not_taken_for_a_host(login):
    with pytest.raises(Invalid, match="percent-encoded"):
        Address.parse(f"nats://{login}@127.0.0.1")


@pytest.mark.parametrize("login", [{"user": "us@er", "password": SECRET + ODD}, {"token": SECRET + ODD}])
def test_odd_characters_work_once_encoded(login, tmp_path):
    config = {"listen": "127.0.0.1:-1", "ports_file_dir": ".", "jetstream": {"store_dir": "."}}
    (tmp_path / "conf").write_text(
        json.dumps(config | {"authorization": login}, indent=1, ensure_ascii=False)
    )
    server = Tethered([find_server(), "--config", "conf", "--log", "log"], cwd=tmp_path)
    try:
        ports = until(lambda: "".join(file.read_text() for file in tmp_path.glob("*.ports")))
        host = urlsplit(json.loads(ports)["nats"][0]).netloc
        url = f"nats://{':'.join(quote(part, safe='') for part in login.values())}@{host},{host}"
        with Space.connect("any", url) as space:
            assert SECRET not in repr([space, space.status(), Address.parse(url)])
    finally:
        server.kill()
        server.wait()


def test_a_file_that_holds_no_credentials_is_refused_and_not_quoted(host, tmp_path):
    (tmp_path / "seed").write_text(SECRET)
    with pytest.raises(Invalid, match="not a NATS credentials file") as failure:
        Space.connect("any", f"nats://{host}?creds={tmp_path}/seed")
    assert SECRET not in str(failure.value)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("status --server nats://{login}", 3),
        ("status --server k8s://{login}", 2),
        ("status nats://{login}", 2),
        ("status --sever=nats://{login}", 2),
        ("backup nats://{login} file", 2),
    ],
)
def test_a_command_that_fails_shows_none(shell, host, arguments, status):
    done = shell(arguments.format(login=f"user:{SECRET}@{host}"), status)
    assert SECRET not in done.stdout + done.stderr


def test_a_clusters_secret_is_not_shown_when_it_is_malformed(shell, host):
    held = base64.b64encode(f"nats://user:{SECRET}℀@{host}".encode()).decode()
    (kubectl := shell.folder / "kubectl").write_text(f"#!/bin/sh\necho {held}")
    kubectl.chmod(0o755)
    done = shell("status --server k8s://any", 2, PATH=f"{shell.folder}:{os.environ['PATH']}")
    assert SECRET not in done.stderr


@pytest.mark.parametrize("option", ["", "--server {url}", "--server={url}"])
def test_a_run_shows_none(shell, url, option):
    shell.pipeline({"handler": "obey", "scale": {"min": 1}})
    run = shell.start(f"run pipeline.yaml {option.format(url=url)}")
    until(lambda: "serving" in shell.log())
    state = shell.folder / ".tuplegrid/test"
    url = url if option else (state / "url").read_text().strip()
    with Space.connect("test", url) as space:
        assert space.submit("test", [{"do": "reject"}]).wait(60)
    shown = [shell.log()]
    for process in [run, *run.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            shown += process.cmdline()
    for command in ("status --json", "dead list"):
        shown.append(shell(f"{command} --space test", TUPLEGRID_URL=url).stdout)
    shown += [file.read_text() for file in state.iterdir() if file.is_file() and file.stat().st_mode & 0o044]
    for secret in (urlsplit(url).password, (state / "token").read_text().strip()):
        assert secret not in "".join(shown)


def test_the_service_shows_none(shell, host):
    service = Service(shell, f"nats://user:{SECRET}@{host}")
    answers = [service.open(path) for path in ("/v1/spaces", "/v1/spaces/any/status", "/readyz", "/metrics")]
    answers.append(service.open("/v1/spaces", token=SECRET))
    assert [answer.status for answer in answers] == [503, 503, 503, 200, 401]
    shown = [answer.read() for answer in answers]
    assert b"tuplegrid_up 0" in shown[3]
    address = urlsplit(service.address)
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {service.token}\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)
    until(lambda: "Authorization Violation" in shell.log())
    for secret in (SECRET, service.token):
        assert secret not in repr(shown) + shell.log()


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}/{SECRET}"])
async def test_a_pipelines_status_and_events_show_none(host, password, monkeypatch, caplog):
    shown = []

    class Api:
        async def set_status(self, _, *what, **__):
            shown.append(what)

        post_event = set_status

    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TUPLEGRID_URL", f"nats://user:{password}@{host}")
    body = document([{"handler": "same"}])
    body["metadata"] |= {"namespace": "here", "uid": "1", "generation": 1}
    await Reconciler(
        Settings("here", ["here"], "image", "client"), Api(), Picture(), body, lambda *_: None
    ).step()
    assert "SpaceUnreachable" in repr(shown)
    assert SECRET not in repr(shown) + caplog.text


def test_a_url_in_place_of_a_spaces_name_is_not_quoted(url):
    with pytest.raises(Invalid) as failure:
        Space.connect(url, url)
    assert urlsplit(url).password not in str(failure.value)


def test_a_client_whose_password_has_been_changed_says_so_and_shows_neither(tmp_path, caplog):
    def configure(password):
        config = {"listen": "127.0.0.1:-1", "ports_file_dir": ".", "jetstream": {"store_dir": "."}}
        login = {"authorization": {"user": "me", "password": password}}
        (tmp_path / "conf").write_text(json.dumps(config | login, indent=1))

    configure(SECRET)
    server = Tethered([find_server(), "--config", "conf", "--log", "log"], cwd=tmp_path)
    try:
        ports = until(lambda: "".join(file.read_text() for file in tmp_path.glob("*.ports")))
        with Space.connect("any", f"nats://me:{SECRET}@{urlsplit(json.loads(ports)['nats'][0]).netloc}"):
            configure(SECRET * 2)
            server.process.send_signal(signal.SIGHUP)
            until(lambda: "no longer accepts this client's credentials" in caplog.text)
        assert SECRET not in caplog.text
    finally:
        server.kill()
        server.wait()
