"""A server that freezes and thaws passes on writes long after their client has sent them again elsewhere."""

from contextlib import suppress

import pytest

from support import all_keys, leftovers, store_of, until
from tuplegrid import Space, Template
from tuplegrid_space.backup import back_up
from tuplegrid_space.bucket import Bucket
from tuplegrid_space.link import NoReply, Refused
from tuplegrid_space.restore import restore
from tuplegrid_space.sweeper import Sweeper

ANY, LARGE = Template.of("N"), {"text": "large " * 200_000}


@pytest.fixture
def thaw(space, monkeypatch):
    """The first try of every batch is held back, and calling this delivers them all."""
    write, held = Bucket.write, {}

    async def hold_back(bucket, writes):
        if (keys := tuple(each.key for each in writes)) not in held:
            held[keys] = writes
            raise NoReply("frozen")
        return await write(bucket, writes)

    def thaw(through=space, lost=()):
        monkeypatch.undo()
        assert held
        for writes in sorted(held.values(), key=len, reverse=True):
            with suppress(Refused):
                if not writes[0].key.endswith(lost):
                    through._run(store_of(through).bucket.write(writes))

    monkeypatch.setattr(Bucket, "write", hold_back)
    return thaw


def sweep(space):
    space._run(store_of(space).bucket.info())
    space._run(Sweeper(store_of(space), grace=0).sweep())


def test_the_first_commit_of_a_client_that_has_gone_is_not_stored_again(url, space, thaw):
    with Space.connect(space.name, url) as brief:
        brief.write({"n": 1}, kind="N")
    assert space.take(ANY) == {"n": 1}
    until(lambda: f"r.{store_of(brief).committer.client}" not in all_keys(space))
    thaw()
    assert space.take(ANY) is None


def test_a_large_entry_is_not_swept_away(space, thaw):
    space.write(LARGE, kind="N")
    thaw()
    sweep(space)
    assert space.take(ANY) == LARGE


def test_a_large_entry_that_has_been_taken_leaves_no_chunks(space, thaw):
    space.write(LARGE, kind="N")
    assert space.take(ANY) == LARGE
    until(lambda: not leftovers(space))
    thaw(lost=".ref")
    assert not leftovers(space)


def test_a_restore_does_not_bring_back_what_has_been_taken_since(url, space, tmp_path, request):
    space.write({"n": 1}, kind="N")
    back_up(url, space.name, file := tmp_path / "backup")
    space._run(store_of(space).bucket.destroy())
    thaw = request.getfixturevalue("thaw")
    restore(url, file)
    with Space.connect(space.name, url) as copy:
        assert copy.take(ANY)
        until(lambda: not leftovers(copy))
        thaw(copy)
        assert copy.take(ANY) is None


def test_a_restore_whose_replies_are_lost_stores_everything_once(url, space, tmp_path, monkeypatch):
    write = Bucket.write

    async def lose_reply(bucket, writes):
        await write(bucket, writes)
        raise NoReply("lost")

    space.write(LARGE, kind="N")
    keys = back_up(url, space.name, file := tmp_path / "backup").keys
    space._run(store_of(space).bucket.destroy())
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "write", lose_reply)
        restore(url, file)
    with Space.connect(space.name, url) as copy:
        assert store_of(copy).bucket.seen == keys + 1
        assert copy.take(ANY) == LARGE
