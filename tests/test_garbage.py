"""What another NATS client writes into the bucket is set aside, and stops nothing."""

import asyncio

import nats
import pytest

from handlers import Doc
from support import all_keys, leftovers, numbers, sorted_numbers, store_of, until
from tuplegrid import Space, Template
from tuplegrid_space.messages import Write

GARBAGE = {
    "binary": b"\xff not JSON",
    "an object": b'{"counts": {"w.later._.k._.soon": 5}, "format": 7}',
    "a pack": b'{"origin": "o", "numbers": [0], "written": 0, "entries": [7]}',
    "nested": b"[" * 100_000,
    "the largest": b"x" * (2**20 - 40),
    "a deletion": b"",
}


def scribble(url, space, keys, data):
    async def publish():
        client = await nats.connect(url)
        for key in keys:
            await client.request(f"$KV.tuplegrid-{space.name}.{key}", data, timeout=30)
        await client.close()

    asyncio.run(publish())


@pytest.mark.parametrize("data", GARBAGE.values(), ids=GARBAGE)
def test_beside_and_over_every_key_it_loses_nothing(grid, data):
    space, stages = (
        grid.space,
        [{"handler": "same", "rateLimit": "1000/s"}, {"handler": "same", "orderBy": "n"}],
    )
    grid.define(*stages)
    space.write(Doc(n=1))
    space.write(large := {"text": "x" * 600_000}, kind="Large")
    space.dictionary("d")["key"] = "value"
    job = grid.submit(numbers(20))
    grid.start(0)
    until(
        lambda: (
            grid.stage(1).depth == 20 and not any(".ready." in k and "input" in k for k in all_keys(space))
        )
    )
    ours = [key for key in all_keys(space) if ".parked." not in key]
    strays = ["e.short", "e.>", "e.w.*.x", "r.stranger", "n.scale.test", "b.x.ref", "other"]
    scribble(grid.url, space, [*ours, *(f"{key}x" for key in ours), *strays], data)
    grid.start(1)
    with Space.connect(space.name, grid.url) as fresh:
        assert sorted_numbers(fresh.job(job.id).results(timeout=60)) == list(range(20))
        assert sorted_numbers(grid.results(numbers(3))) == [0, 1, 2]
        assert fresh.take_many(Doc) == [Doc(n=1)]
        assert fresh.take(Template.of("Large")) == large
        assert dict(fresh.dictionary("d")) == {"key": "value"}
        assert fresh.count(Template.of()) == len(list(fresh.contents(Template.of()))) == 0
    assert any(key.startswith("x.") for key in all_keys(space)) == bool(data)


def test_a_damaged_pack_is_set_aside_too(space):
    space.write(Doc(n=1))
    (key,) = leftovers(space)
    space._run(store_of(space).bucket.write([Write(key + "a", b"\xff"), Write(key + "b", b'{"origin": 1}')]))
    assert space.take_many(Doc) == [Doc(n=1)]
    assert len([key for key in all_keys(space) if key.startswith("x.")]) == 2
