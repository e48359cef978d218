"""Commits and reads against the server's limits, and against replicas that disagree for a moment."""

import asyncio
import itertools
from contextlib import AsyncExitStack

import pytest

from handlers import Doc
from tuplegrid import AsyncSpace
from tuplegrid_space.keys import Key, new_id
from tuplegrid_space.link import Link, Refused

TOO_MANY_BATCHES = 10210


async def test_60_clients_commit_at_once_though_the_server_allows_50_open_batches(url, monkeypatch):
    name, request_json = new_id(), Link.request_json
    all_open, refusals = asyncio.Barrier(60), []

    async def end_batch_once_all_are_open(link, subject, data, headers=None):
        if "Nats-Batch-Commit" in (headers or {}) and link not in waited:
            waited.add(link)
            await request_json(link, "$JS.API.INFO", b"")  # nats-py's flush can overtake what it has queued
            await all_open.wait()
        try:
            return await request_json(link, subject, data, headers)
        except Refused as error:
            refusals.append(error.code)
            raise

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AsyncSpace.connect(name, url)) for _ in range(60)]
        await clients[0].write(Doc(n=-1))
        waited = set()
        monkeypatch.setattr(Link, "request_json", end_batch_once_all_are_open)
        await asyncio.gather(*(client.write(Doc(n=n)) for n, client in enumerate(clients)))
        assert len([code for code in refusals if code in (10176, TOO_MANY_BATCHES)]) >= 10
        assert sorted([doc.n async for doc in clients[0].contents(Doc)]) == list(range(-1, 60))
        assert await clients[0].count(Doc) == 61


def lag_behind(monkeypatch, looks):
    """Until it has been asked for its state so often, the leader answers as if its stream were empty."""
    request_json = Link.request_json

    async def answer(link, subject, data, headers=None):
        nonlocal looks
        reply = await request_json(link, subject, data, headers)
        if looks and ".STREAM.MSG.GET." in subject:
            raise Refused({"err_code": 10037})
        if looks and ".STREAM.INFO." in subject:
            looks -= 1
            reply["state"]["last_seq"] = 0
        return reply

    monkeypatch.setattr(Link, "clustered", True)
    monkeypatch.setattr(Link, "request_json", answer)


async def test_a_pack_that_a_follower_has_before_the_leader_is_not_taken_for_gone(url, monkeypatch):
    async with AsyncSpace.connect(new_id(), url) as reader, AsyncSpace.connect(reader.name, url) as writer:
        await writer.write(Doc(n=1))
        lag_behind(monkeypatch, looks=2)
        packs = await anext(reader.store.scan(Key()))
        assert await reader.store.current(packs) == packs


@pytest.mark.parametrize("reconnected", [False, True])
async def test_a_deposed_leader_that_lacks_a_clients_write_is_not_believed(url, monkeypatch, reconnected):
    async with AsyncSpace.connect(new_id(), url) as space:
        await space.write(Doc(n=1))
        lag_behind(monkeypatch, looks=2)
        monkeypatch.setattr(Link, "connection", int(reconnected))
        bucket = space.store.bucket
        assert (await (bucket.last("catalog") if reconnected else bucket.next(str(Key()), after=0))).data


async def test_a_deposed_leader_that_answers_first_makes_no_job_look_done_and_no_key_absent(
    grid, monkeypatch
):
    request_json, stale = Link.request_json, itertools.cycle([True, True, False])

    async def answer(link, subject, data, headers=None):
        if ".STREAM.MSG.GET." in subject and next(stale):
            raise Refused({"err_code": 10037})
        return await request_json(link, subject, data, headers)

    grid.define({"handler": "same"})
    job, shared = grid.submit({"n": 1}), grid.space.dictionary("shared")
    shared["key"] = 1
    monkeypatch.setattr(Link, "clustered", True)
    monkeypatch.setattr(Link, "request_json", answer)
    assert (job.done(), shared.get("key"), shared.get("other")) == (False, 1, None)


async def test_a_state_stays_in_its_place_when_a_lost_commit_gives_back_what_it_took(url):
    async with AsyncSpace.connect(new_id(), url) as space:
        await (states := space.dictionary("states")).set("key", 1)
        await space.store.release(await anext(space.store.scan(Key())))
        assert await states.get("key") == 1


async def test_a_commit_that_a_deposed_leader_refuses_and_the_new_one_stores_happens_once(url, monkeypatch):
    request_json, refusals = Link.request_json, [Refused({"err_code": 10071})]

    async def answer(link, subject, data, headers=None):
        reply = await request_json(link, subject, data, headers)
        if "Nats-Batch-Commit" in (headers or {}) and refusals:
            raise refusals.pop()
        return reply

    async with AsyncSpace.connect(new_id(), url) as space:
        monkeypatch.setattr(Link, "clustered", True)
        monkeypatch.setattr(Link, "request_json", answer)
        await space.write(Doc(n=1))
        await space.store.committer.fold(space.store.committer.client)  # as after ten idle minutes
        await space.write(Doc(n=2))
        assert (refusals, await space.count(Doc)) == ([], 2)
