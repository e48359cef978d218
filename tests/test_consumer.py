"""A lane's consumer only spreads the work, so no failure of its own may stop a stage."""

import asyncio
import json
import signal

import psutil
import pytest

from support import document, numbers, sorted_numbers, store_of, until
from tuplegrid import AsyncSpace, Template
from tuplegrid_space.consumer import Consumer
from tuplegrid_space.feed import Feed
from tuplegrid_space.keys import State, new_id
from tuplegrid_worker.plan import assignments, route
from tuplegrid_worker.validation import to_pipeline


def ask_consumer(grid, verb, body=None):
    store = store_of(grid.space)
    consumer = Consumer(store, State.READY, assignments(grid.pipeline)[0].queue.id, print, print)
    return grid.space._run(store.bucket.link.api(f"CONSUMER.{verb}.{consumer.name}", body))


def deliveries(grid):
    return ask_consumer(grid, "INFO")["delivered"]["consumer_seq"]


def leave_unanswered(server, folder, subject):
    """As a cluster does while a consumer has no leader, or one that lags."""
    file = folder / "server/nats.conf"
    config = json.loads(file.read_text())
    (account,) = config["accounts"].values()
    account["users"][0]["permissions"] = {"publish": {"deny": [subject]}}
    file.write_text(json.dumps(config, indent=2))
    server.child.process.send_signal(signal.SIGHUP)
    until(lambda: "Reloaded server" in (folder / "server/nats.log").read_text())


@pytest.mark.parametrize("stage", [{}, {"orderBy": "key"}, {"concurrency": 8}], ids=str)
def test_replicas_share_a_lane_whose_consumer_hands_out_nothing_and_call_once_for_each_entry(grid, stage):
    grid.run({"handler": "obey", "params": {"sleep": 0.002}, **stage})
    grid.start()
    assert grid.results([{"n": -1, "key": 0}])
    ask_consumer(grid, "PAUSE", {"pause_until": "2200-01-01T00:00:00Z"})
    before = deliveries(grid)
    assert sorted_numbers(grid.results([{"n": n, "key": n % 3} for n in range(300)])) == list(range(300))
    assert sorted_numbers(grid.calls()) == list(range(-1, 300))
    assert deliveries(grid) == before

    ask_consumer(grid, "PAUSE", {})
    until(lambda: grid.results([{"n": 0, "key": 0}]) and deliveries(grid) > before)


def test_batches_fill_while_nothing_answers_for_the_consumer(own_server, grid, tmp_path):
    leave_unanswered(own_server, tmp_path, "$JS.API.CONSUMER.>")
    grid.define({"handler": "batched", "batch": 20})
    for entry in numbers(20):  # a pack for each
        grid.space.write(entry, kind="test/_input")
    grid.start()
    assert grid.space.take(Template.of("test/s0"), timeout=60)["batch"] == 20


def test_a_dead_workers_pack_comes_back_amid_traffic_while_the_consumer_does_not_say_how_far_it_is(
    own_server, grid, tmp_path
):
    leave_unanswered(own_server, tmp_path, "$JS.API.CONSUMER.INFO.>")
    grid.run({"handler": "obey"})
    job = grid.submit([{"n": -1, "do": "kill worker"}])
    grid.workers[0].wait()
    grid.start()
    until(lambda: grid.submit(numbers(1)) and len(grid.calls(n=-1)) > 1, timeout=30, every=0.2)
    job.cancel()


def test_a_stage_runs_while_nothing_answers_for_its_consumer(own_server, grid, tmp_path):
    leave_unanswered(own_server, tmp_path, "$JS.API.CONSUMER.>")
    grid.run({"handler": "obey"})
    grid.start()
    # A replica that took the silence for an outage would never count the other as dead.
    job = grid.submit([{"n": 0, "gated": True}])
    (call,) = until(grid.calls)
    psutil.Process(call["pid"]).parent().kill()
    grid.open_gate()
    assert sorted_numbers(job.results(timeout=60)) == [0]
    assert sorted_numbers(grid.results(numbers(500))) == list(range(500))


def test_a_consumer_is_used_though_its_creation_is_not_confirmed(own_server, grid, tmp_path):
    (first,) = grid.run({"handler": "same"})
    assert grid.results(numbers(1))
    first.process.terminate()
    first.wait()
    before = deliveries(grid)
    leave_unanswered(own_server, tmp_path, "$JS.API.CONSUMER.CREATE.>")
    grid.start()
    until(lambda: grid.results(numbers(1)) and deliveries(grid) > before)


@pytest.mark.parametrize("delivery_lost", [False, True])
async def test_an_abandoned_pack_is_struck_unless_its_delivery_was_lost(url, delivery_lost):
    async with AsyncSpace.connect(new_id(), url) as space:
        store, received = space.store, asyncio.Queue()
        pipeline = to_pipeline(document([{"handler": "obey"}]))
        await store.update_catalog(lambda catalog: catalog.with_route("test", route(pipeline)))
        await space.submit("test", numbers(3))
        feed = Feed(
            store, assignments(pipeline)[0].queue.id, lambda stored, _: received.put_nowait(stored), wake=bool
        )
        async with feed.consumer.listening():
            await feed.ask(1)
            await received.get()
            if delivery_lost:
                await store.bucket.link._client.force_reconnect()
            while received.empty():
                await feed.tidy(occupied=True)
                await feed.ask(2)
                await asyncio.sleep(0.1)
        assert received.get_nowait().pack.strikes == (0 if delivery_lost else 1)
