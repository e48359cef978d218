"""Limits and habits of nats-server and nats-py that the code has to allow for."""

import asyncio
import json
import signal
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from support import numbers, sorted_numbers, store_of, until
from tuplegrid import Space, Template, Unavailable
from tuplegrid_space.address import Address
from tuplegrid_space.link import Link


def test_a_client_outlasts_a_password_that_is_wrong_for_a_while(own_server, tmp_path):
    file = tmp_path / "server/nats.conf"
    right = file.read_text()
    with Space.connect("test", own_server.url) as space:
        for config, connected in [
            (right.replace(urlsplit(own_server.url).password, "other"), False),
            (right, True),
        ]:
            file.write_text(config)
            own_server.child.process.send_signal(signal.SIGHUP)
            until(lambda connected=connected: store_of(space).bucket.link.connected == connected)
        space.write({"n": 1}, kind="N")
        assert space.count(Template.of("N")) == 1


def test_an_entry_may_match_more_stages_than_a_consumers_name_could_list(grid):
    grid.define(
        *(
            {
                "handler": "same",
                "take": {"kind": "N", "where": {"n": {"lt": 100 + i}}},
                "write": {"kind": "Done"},
            }
            for i in range(30)
        )
    )
    job = grid.submit(numbers(3))
    grid.start()
    assert sorted_numbers(job.results(timeout=60)) == [0, 1, 2]


def test_a_server_that_takes_only_small_messages_is_refused(own_server, tmp_path):
    file = tmp_path / "server/nats.conf"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_payload": 2**18}, indent=2))
    own_server.child.process.send_signal(signal.SIGHUP)
    until(lambda: "Reloaded server" in (tmp_path / "server/nats.log").read_text())
    with pytest.raises(Unavailable, match="max_payload below"):
        Space.connect("test", own_server.url)


def test_a_large_commit_gets_through_a_slow_line(url, space):
    target = urlsplit(url)

    def pump(source, sink, bytes_a_second):
        with suppress(OSError):
            while data := source.recv(16384):
                sink.sendall(data)
                time.sleep(len(data) / bytes_a_second)

    def relay(listener):
        near, far = listener.accept()[0], socket.create_connection((target.hostname, target.port))
        with near, far:
            threading.Thread(target=pump, args=(far, near, 1e9), daemon=True).start()
            pump(near, far, 500_000)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        with Space.connect(
            space.name, url.replace(f":{target.port}", f":{listener.getsockname()[1]}")
        ) as slow:
            slow.write_many([{"text": "x" * 100_000}] * 60, kind="N")
    assert space.count(Template.of("N")) == 60


async def test_a_connection_can_be_cancelled_at_any_step(url):
    for steps in range(40):
        link = Link(Address.parse(url), patience=1)
        opening = asyncio.create_task(link.open())
        for _ in range(steps):
            await asyncio.sleep(0)
        was_under_way = opening.cancel()
        await asyncio.wait([opening])
        assert opening.cancelled() == was_under_way != link.connected
        await link.close()
