import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from handlers import Doc
from support import TESTS, leftovers, numbers, store_of, until
from tuplegrid import Conflict, Invalid, Template
from tuplegrid_space.link import NoReply


def test_writes_are_private_until_commit(space, other):
    with space.transaction() as tx:
        tx.write_many([Doc(n=1), Doc(n=2)])
        assert (tx.read(Doc.where(n=1)), tx.take(Doc.where(n=2)), tx.count(Doc)) == (Doc(n=1), Doc(n=2), 1)
        assert other.read(Doc) is None
    assert list(other.contents(Doc)) == [Doc(n=1)]
    with pytest.raises(Invalid, match="already ended"):
        tx.write(Doc(n=3))


def test_an_exception_gives_back_what_was_taken_and_forgets_what_was_written(space, other):
    space.write_many([Doc(n=1), Doc(n=2)])
    with pytest.raises(KeyError), space.transaction() as tx:
        tx.write(Doc(n=3))
        assert tx.take(Doc.where(n=1))
        assert list(other.contents(Doc)) == [Doc(n=2)]
        raise KeyError
    assert sorted(doc.n for doc in other.contents(Doc)) == [1, 2]


def test_an_entry_that_is_read_can_be_read_but_not_taken_until_all_readers_end(space, other):
    space.write(Doc(n=1))
    with space.transaction() as first:
        with other.transaction() as second:
            assert first.read(Doc) == second.read(Doc) == other.read(Doc) == Doc(n=1)
            assert other.take(Doc) is first.take(Doc) is None
        assert other.take(Doc) is None
        assert first.take(Doc) == Doc(n=1)
    assert other.read(Doc) is None
    until(lambda: leftovers(space) == [])


@pytest.mark.parametrize(("ending", "found"), [("commit", None), ("abort", Doc(n=1))])
def test_if_exists_waits_only_while_the_match_is_held(space, other, ending, found):
    assert other.take_if_exists(Doc, timeout=None) is None
    space.write(Doc(n=1))
    with ThreadPoolExecutor() as pool, space.transaction() as tx:
        tx.take(Doc)
        assert tx.take_if_exists(Doc, timeout=None) is None
        taking = pool.submit(other.take_if_exists, Doc, timeout=None)
        until(lambda: other._inner.finder._waiters)
        getattr(tx, ending)()
        assert taking.result() == found


@pytest.mark.parametrize("stored", [True, False])
def test_a_lost_reply_neither_loses_nor_doubles(space, monkeypatch, stored):
    bucket, lost = store_of(space).bucket, []
    write = bucket.write

    async def lose_every_other_reply(writes):
        lost.append(len(writes) > 1 and not (lost and any(lost[-2:])))
        if not lost[-1] or stored:
            first = await write(writes)
        if lost[-1]:
            raise NoReply
        return first

    monkeypatch.setattr(bucket, "write", lose_every_other_reply)
    for n in range(10):
        space.write(Doc(n=n))
        with space.transaction() as tx:
            tx.write(Doc(n=tx.take(Doc.where(status="new")).n, status="moved"))
    assert sum(lost) >= 10
    assert space.count(Doc) == 10
    assert [doc.n for doc in space.take_many(Doc.where(status="moved"))] == list(range(10))


def test_a_transaction_that_lost_its_entry_commits_nothing(space, other):
    space.write(Doc(n=1))
    with pytest.raises(Conflict, match="lost an entry"), space.transaction() as tx:
        tx.take(Doc)
        tx.write(Doc(n=2))
        store_of(space).committer.holds.clear()  # as others see it once it has been silent for a lease
        store_of(space).committer.announce()
        assert other.take(Doc, timeout=30) == Doc(n=1)
    assert space.count(Doc) == 0


@pytest.mark.parametrize("handler", ["spend", "spend_async"])
def test_what_a_handler_does_through_its_context_commits_with_its_stage(grid, handler):
    grid.space.write_many([{"ticket": n} for n in range(4)], kind="Ticket")
    grid.run({"handler": handler, "retry": {"backoff": "10ms"}})
    assert len(grid.failures([{"n": 9, "do": "reject"}])) == 1
    results = grid.results([*numbers(2), {"n": 2, "fail": 2}])
    assert len({result["ticket"] for result in results}) == 3
    assert sorted(audit["n"] for audit in grid.space.contents(Template.of("Audit"))) == [0, 1, 2]
    assert grid.space.count(Template.of("Ticket")) == 1


@pytest.mark.parametrize("concurrency", [1, 4])
def test_handlers_that_all_read_one_entry_run_once_and_leave_it_as_it_was(grid, concurrency):
    grid.space.write({"colour": "red"}, kind="Settings")
    grid.run({"handler": "consult", "concurrency": concurrency})
    assert [result["colour"] for result in grid.results(numbers(40))] == ["red"] * 40
    assert len(grid.calls()) == grid.space.count(Template.of("Audit")) == 40
    assert grid.space.take_many(Template.of("Settings")) == [{"colour": "red"}]


def test_the_handler_of_a_cancelled_job_gives_back_what_it_took(grid):
    grid.space.write({"ticket": 1}, kind="Ticket")
    grid.run({"handler": "spend"})
    job = grid.submit({"n": 0, "gated": True})
    until(grid.calls)
    job.cancel()
    grid.open_gate()
    assert grid.space.take(Template.of("Ticket"), timeout=10) == {"ticket": 1}


def test_a_stage_does_not_get_what_a_transaction_holds(grid):
    grid.define({"handler": "obey", "take": {"kind": "Doc"}})
    grid.space.write_many([Doc(n=1), Doc(n=2)])
    with grid.space.transaction() as tx:
        tx.take(Doc.where(n=1))
        grid.start()
        until(lambda: grid.stage().done == 1)
        assert [call["n"] for call in grid.calls()] == [2]
        tx.abort()
    until(lambda: grid.stage().done == 2)


TELLER = """
import random, sys
from tuplegrid import Conflict, Space
from handlers import Doc

with Space.connect(*sys.argv[1:]) as bank:
    while True:
        try:
            with bank.transaction() as tx:
                accounts = sorted(random.sample(range(12), 2))
                one, two = (tx.take(Doc.where(status=f"account {n}"), timeout=0.2) for n in accounts)
                if not (one and two):
                    tx.abort()
                    continue
                amount = random.randint(-9, 9)
                tx.write_many([Doc(n=one.n - amount, status=one.status), Doc(n=two.n + amount, status=two.status)])
                tx.write({}, kind="Transfer")
        except Conflict:
            pass
"""


def test_a_bank_keeps_its_total_while_tellers_are_killed_and_frozen(url, space):
    space.write_many(Doc(n=100, status=f"account {n}") for n in range(12))
    chance = random.Random(1)

    def teller():
        return subprocess.Popen([sys.executable, "-c", TELLER, space.name, url], cwd=TESTS)

    def await_transfers():
        wanted = space.count(Template.of("Transfer")) + chance.randint(5, 30)
        until(lambda: space.count(Template.of("Transfer")) >= wanted)

    tellers = [teller() for _ in range(4)]
    try:
        for victim in range(3):
            await_transfers()
            tellers[victim].kill()
            tellers.append(teller())
        await_transfers()
        tellers[3].send_signal(signal.SIGSTOP)
        frozen_at = store_of(space).now()
        until(lambda: space.count(Doc) >= 0 and store_of(space).now() > frozen_at + 11, every=0.2)
        tellers[3].send_signal(signal.SIGCONT)
        await_transfers()
    finally:
        for each in tellers:
            each.kill()
            each.wait()
    until(lambda: space.count(Doc) >= 12)
    accounts = list(space.contents(Doc))
    assert (len(accounts), len({a.status for a in accounts}), sum(a.n for a in accounts)) == (12, 12, 1200)
