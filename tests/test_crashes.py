"""A consumed entry stays consumed when the server is killed.

Two obvious ways to remove a key bring entries back. Each scenario runs on the real store, and on a copy
changed to use the wrong way, to prove that it would notice.
"""

import base64
from contextlib import suppress

import pytest

from handlers import Doc
from support import leftovers, store_of, until
from tuplegrid import Space
from tuplegrid_space.link import Refused
from tuplegrid_space.messages import Write
from tuplegrid_space.sweeper import Sweeper


def change_marker_headers(monkeypatch, change):
    headers = Write.headers

    def changed(write, prefix):
        return headers(write, prefix) if write.data else change(headers(write, prefix))

    monkeypatch.setattr(Write, "headers", changed)


def without_rollup(headers):
    return {name: value for name, value in headers.items() if name != "Nats-Rollup"}


def never_purge(space, monkeypatch):
    async def nothing(*_, **__):
        pass

    monkeypatch.setattr(store_of(space).bucket, "purge", nothing)


def let_markers_expire(space, monkeypatch, history):
    bucket = store_of(space).bucket
    config = space._run(bucket.info())["config"] | {"max_msgs_per_subject": history, "allow_msg_ttl": True}
    space._run(bucket.link.api(f"STREAM.UPDATE.{bucket.stream}", config))
    change_marker_headers(monkeypatch, lambda headers: headers | {"Nats-TTL": "1"})
    never_purge(space, monkeypatch)


def entries_back_after_a_kill(server, space):
    bucket = store_of(space).bucket
    for n in range(5):
        space.write(Doc(n=n))
    assert len(space.take_many(Doc)) == 5

    def has_ttl(key):
        query = {"last_by_subj": bucket.prefix + key}
        with suppress(Refused):  # it has just gone
            message = space._run(bucket.link.api(f"STREAM.MSG.GET.{bucket.stream}", query))["message"]
            return b"Nats-TTL" in base64.b64decode(message.get("hdrs", ""))
        return False

    until(lambda: not any(map(has_ttl, leftovers(space))), every=0.3)
    server.child.kill()
    until(lambda: bucket.link.troubled_at > 0 and bucket.link.connected)
    with Space.connect(space.name, server.url) as after:
        return after.take_many(Doc)


@pytest.mark.parametrize("wrong", [False, True], ids=["as it is", "history 1 and a TTL"])
def test_a_kill_after_markers_are_gone_brings_nothing_back(own_server, monkeypatch, wrong):
    with Space.connect("crash", own_server.url) as space:
        if wrong:
            let_markers_expire(space, monkeypatch, history=1)
            change_marker_headers(monkeypatch, without_rollup)
        assert bool(entries_back_after_a_kill(own_server, space)) == wrong


@pytest.mark.parametrize("wrong", [False, True], ids=["as it is", "a rollup and a TTL"])
def test_a_kill_between_a_marker_and_its_rollup_brings_nothing_back(own_server, monkeypatch, wrong):
    """Few kills land in that moment, so what one leaves is made here: the marker, on top of the value."""
    with Space.connect("crash", own_server.url) as space:
        if wrong:
            let_markers_expire(space, monkeypatch, history=2)
        change_marker_headers(monkeypatch, without_rollup)
        never_purge(space, monkeypatch)
        assert bool(entries_back_after_a_kill(own_server, space)) == wrong
        assert wrong or until(lambda: leftovers(space) == [])


def test_a_sweep_removes_what_a_crashed_client_left_and_keeps_the_counts(url, space, monkeypatch):
    async def crash(*_):
        raise ConnectionError

    crashed = Space.connect(space.name, url)
    never_purge(crashed, monkeypatch)
    crashed.write_many([Doc(n=1)])
    crashed.write(Doc(n=2), id="remembered")
    crashed.take(Doc.where(n=1))
    monkeypatch.setattr(store_of(crashed).committer, "commit", crash)
    with pytest.raises(ConnectionError):
        crashed.write({"text": "x" * 600_000}, kind="Large")
    assert len(leftovers(space)) == 5

    sweeper = Sweeper(store_of(space), grace=0)
    until(lambda: space._run(sweeper.sweep()) or len(leftovers(space)) == 1)
    space._run(store_of(space).committer.fold(store_of(crashed).committer.client))
    space.write(Doc(n=2), id="remembered")
    assert space.count(Doc) == 1
    crashed.close()
