import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import nats
import pytest

from handlers import Doc, Pdf
from support import all_keys, leftovers, store_of, until
from tuplegrid import (
    AsyncSpace,
    Entry,
    Invalid,
    Is,
    LeaseExpired,
    Missed,
    Space,
    Template,
    TooLarge,
    Unavailable,
)
from tuplegrid_space.keys import new_id
from tuplegrid_space.messages import Write


class Note(Entry):
    text: str | None = None
    at: datetime | None = None


class Unique(Entry, index=("n",)):
    n: int


def test_read_copies_and_take_removes(space, other):
    space.write(Doc(n=1))
    assert other.read(Doc) == other.read(Doc.where(n=1)) == other.take(Doc.where(status="new")) == Doc(n=1)
    assert space.take(Doc) is None
    until(lambda: leftovers(space) == [])


def test_the_space_is_a_multiset(space):
    space.write_many([Doc(n=1)] * 3)
    assert space.count(Doc) == space.count(Doc.where(n=1)) == 3
    assert space.take_many(Doc, limit=2) == [Doc(n=1)] * 2
    assert list(space.contents(Doc)) == [Doc(n=1)]


def test_a_lone_taker_gets_one_write_in_order(space):
    space.write_many(Doc(n=n) for n in range(600))
    assert [doc.n for _ in range(6) for doc in space.take_many(Doc)] == list(range(600))


def test_templates_match_subtypes_predicates_none_and_dates(space):
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    space.write_many([Doc(n=1), Pdf(n=2, status="old"), Doc(n=3), Note(), Note(text="a*b.c", at=noon)])
    assert space.read(Doc.where(status="old")) == Pdf(n=2, status="old")
    assert (space.count(Doc), space.count(Pdf), space.count(Entry), space.count(Template.of())) == (
        3,
        1,
        5,
        5,
    )
    assert space.count(Doc.where(n=Is.between(2, 3))) == space.count(Doc.where(n=Is.one_of([1, 3, 9]))) == 2
    assert space.read(Note.where(text=None)) == Note()
    assert space.read(Note.where(text=Is.like("a*%"), at=noon)).at == noon
    assert space.read(Template.of("Pdf")) == {"n": 2, "status": "old", "pages": 1}
    assert len(space.take_many([Pdf, Note.where(text=None)])) == 2


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda s: s.take(Doc.where(stauts="new"), timeout=None), "no field 'stauts'"),
        (lambda s: s.take(Doc.where(n="1"), timeout=None), "no Doc can have that n"),
        (lambda s: s.take(Doc(n=1)), "expected a template"),
        (lambda s: s.write({"n": 1}), "pass kind="),
        (lambda s: s.write(Doc(n="1")), "does not fit Doc"),
        (lambda s: s.write(Doc(n=1), lease=-1), "lease must be"),
        (lambda s: s.write(Doc(n=1), lease=0), "a lease of 0"),
        (lambda s: s.write(Doc(n=1), id=""), "id is text"),
        (lambda s: s.take_many(Template.of("Doc", n=float("inf"))), "JSON has no inf"),
        (lambda s: s.take_many(Doc.where(status=Is.one_of("new"))), "takes a list"),
        (lambda s: s.dictionary("d").pop(float("nan")), "would come back as None"),
        (lambda s: s.dictionary("d").update({b"abc": 1}), "would come back as 'YWJj'"),
        (lambda s: s.write(Doc(n=1), kind="Archive"), "keeps its own kind"),
        (lambda s: s.write_many([Doc(n=1), 7]), "not int"),
        (lambda s: s.write({"it": object()}, kind="A"), "cannot be serialised"),
        (lambda s: s.write({"it": eval("[" * 199 + "[]" + "]" * 199)}, kind="A"), "nesting"),
        (lambda s: s.submit("absent", [{}]), "no pipeline named 'absent'"),
        (lambda s: s.job("x.>"), "not a job's id"),
    ],
)
def test_misuse_is_refused_with_its_cause_and_writes_nothing(space, misuse, cause):
    with pytest.raises(Invalid, match=cause):
        misuse(space)
    assert space.count(Entry) == 0


def test_a_blocked_take_is_woken_by_the_first_entry_of_a_new_subtype(space, other):
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(space.take, Doc.where(status="new"), timeout=30)
        until(lambda: space._inner.finder._waiters)
        other.write(Pdf(n=1))
        assert taking.result() == Pdf(n=1)


def test_no_entry_goes_to_two_takers(url, space):
    space.write_many(Doc(n=n) for n in range(300))

    def take_all(_):
        with Space.connect(space.name, url) as client:
            return [doc.n for doc in iter(lambda: client.take(Doc), None)]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(n for taken in pool.map(take_all, range(6)) for n in taken) == list(range(300))


def test_adding_an_indexed_field_strands_nothing_even_from_old_clients(space, other):
    class Before(Entry, kind="Grown"):
        n: int

    class After(Entry, kind="Grown", index=("n",)):
        n: int

    space.write(Before(n=1))
    stale = store_of(space).catalog
    other.write(After(n=1))
    until(lambda: store_of(space).catalog != stale)
    store_of(space).catalog = stale
    space.write(Before(n=1))
    assert other.take_many(After.where(n=1)) == [After(n=1)] * 3


def test_a_write_too_large_for_one_batch_is_whole(space, other):
    space.write_many(Unique(n=n) for n in range(10_000))
    assert other.count(Unique) == 10_000
    assert other.take(Unique.where(n=9876)) == Unique(n=9876)
    assert other.clear(Unique) == 9999
    until(lambda: leftovers(space) == [])


def test_a_large_write_whose_writer_dies_after_the_commit_is_finished_by_the_next_reader(
    space, other, monkeypatch
):
    async def die(_):
        raise Unavailable

    monkeypatch.setattr(store_of(space), "expand", die)
    space.write_many(Unique(n=n) for n in range(2000))
    assert any(".manifest." in key for key in all_keys(space))
    assert other.count(Unique) == 2000


def test_an_entry_at_the_size_limit_is_stored_and_a_larger_one_is_refused(space):
    text = "x" * (256 * 2**20 - len('{"text":"","at":null}'))
    space.write(Note(text=text))
    assert space.take(Note).text == text
    until(lambda: leftovers(space) == [])
    with pytest.raises(TooLarge, match="268,435,457 bytes; the limit is 256 MiB"):
        space.write(Note(text=text + "x"))


def test_an_expired_entry_is_never_returned_and_is_removed(space):
    lease = space.write(Doc(n=1), lease=timedelta(milliseconds=200))
    written = store_of(space).now()
    until(lambda: store_of(space).now() > written + 0.2)
    assert (space.read(Doc), space.count(Doc)) == (None, 0)
    with pytest.raises(LeaseExpired):
        lease.renew(60)
    until(lambda: space.count(Doc) == 0 and leftovers(space) == [])


def test_a_lease_follows_its_entry_through_renewal_and_change(space):
    lease = space.write(Doc(n=1), lease=3)
    lease.renew(None)
    assert space.change(Doc, lambda doc: Doc(n=2, status="old")) == space.read(Doc.where(status="old"))
    lease.cancel()
    assert space.count(Doc) == 0
    with pytest.raises(LeaseExpired):
        lease.cancel()


def test_a_delayed_entry_appears_no_sooner_than_it_is_due(space, other):
    due = store_of(space).now() + 2.5
    space.write(Doc(n=1), delay=2.5)
    assert other.take(Doc, timeout=30) == Doc(n=1)
    assert store_of(space).now() >= due


def test_a_write_with_a_used_id_adds_nothing_even_after_the_first_was_taken(space, other):
    space.write(Doc(n=1), id="order 1.*")
    assert space.take(Doc)
    other.write(Doc(n=1), id="order 1.*")
    assert space.count(Doc) == 0


def test_change_is_atomic(space, other):
    space.write(Doc(n=0))

    def add(client):
        for _ in range(25):
            assert client.change(Doc, lambda doc: Doc(n=doc.n + 1), timeout=30)

    with ThreadPoolExecutor() as pool:
        list(pool.map(add, [space, other, space, other]))
    assert list(space.contents(Doc)) == [Doc(n=100)]


def test_change_checks_types_and_keeps_the_fields_that_its_class_does_not_know(space):
    space.write({"n": 1, "newer": [7]}, kind="Unique")
    with pytest.raises(Invalid, match="Expected `int`"):
        space.change(Unique, lambda entry: Unique(n=entry.n / 2))
    space.change(Unique, lambda entry: Unique(n=entry.n + 1))
    assert space.take(Template.of("Unique")) == {"n": 2, "newer": [7]}


def test_times_are_ordered_as_times_and_what_would_match_wrongly_is_refused(space):
    class Sale(Entry):
        at: datetime
        took: timedelta
        price: Decimal | None = None

    noon = datetime(2027, 1, 1, 12, tzinfo=UTC)
    space.write(Sale(at=noon + timedelta(seconds=0.5), took=timedelta(seconds=100)))
    assert space.count(Sale.where(at=Is.gt(noon), took=Is.gt(timedelta(seconds=20)))) == 1
    assert space.count(Sale.where(at=Is.lt(noon.astimezone(timezone(timedelta(hours=2)))))) == 0
    assert space.count(Sale.where(at=Is.gt(noon.replace(tzinfo=None)))) == 1
    for template in (lambda: Sale.where(price=Is.gt(20)), lambda: Template.of(price=Is.lt(Decimal(20)))):
        with pytest.raises(Invalid, match="price: a Decimal"):
            template()
    with pytest.raises(Invalid, match="omit_defaults"):
        type(Entry)("Terse", (Entry,), {}, omit_defaults=True)


def test_closing_a_space_ends_its_waits(url, space):
    with ThreadPoolExecutor() as threads, Space.connect(space.name, url) as own:
        listening = threads.submit(list, own.notify(Doc))
        taking = threads.submit(own.take, Doc, None)
        until(lambda: own._inner.finder._waiters == 2)
    assert listening.result() == [] and isinstance(taking.exception(), Unavailable)


def test_a_listener_is_told_when_a_delay_ends_and_a_query_of_a_change(space):
    with space.notify(Doc) as listener:
        space.write(Doc(n=0), delay=0.1)
        assert listener.get(60) == Doc(n=0)
    with space.query(Doc, timeout=60) as query:
        assert next(query) == Doc(n=0)
        space.change(Doc, lambda _: Doc(n=1))
        assert next(query) == Doc(n=1)


def test_notify_sees_each_new_entry_once_however_short_lived(space, other):
    space.write(Doc(n=-1))
    with space.notify(Doc.where(n=Is.ne(3))) as listener:
        for n in range(6):
            other.write_many([Pdf(n=n), Note()])
            with other.transaction() as tx:
                tx.take(Pdf)
                tx.abort()
            assert other.take(Pdf)
        assert [listener.get(10).n for _ in range(5)] == [0, 1, 2, 4, 5]
        assert listener.get(0) is None


def test_notify_reports_a_gap_and_goes_on(own_server):
    with Space.connect("gap", own_server.url) as space, space.notify(Doc) as listener:
        own_server.child.kill()
        with pytest.raises(Missed):
            listener.get(30)
        space.write(Doc(n=1))
        assert next(listener) == Doc(n=1)


def test_a_transient_space_is_gone_after_a_restart_and_a_stored_one_is_not(own_server):
    for name in ("transient", "stored"):
        with Space.connect(name, own_server.url, transient=name == "transient") as space:
            space.write(Doc(n=1))
    with Space.connect("stored", own_server.url) as space:
        own_server.child.kill()
        assert space.count(Doc) == 1
    with Space.connect("transient", own_server.url) as space:
        assert space.count(Doc) == 0


async def test_a_cancelled_take_loses_nothing(url):
    async with AsyncSpace.connect(new_id(), url) as space:
        await space.write_many(Doc(n=n) for n in range(40))
        taken = []
        for attempt in range(40):
            taking = asyncio.create_task(space.take(Doc))
            await asyncio.wait([taking], timeout=attempt / 8000)
            taking.cancel()
            taken += [
                doc for doc in await asyncio.gather(taking, return_exceptions=True) if isinstance(doc, Doc)
            ]
        while len(taken) < 40:
            taken.append(await space.take(Doc, timeout=10))
        assert sorted(doc.n for doc in taken) == list(range(40))
        assert await space.count(Doc) == 0


async def test_a_take_that_is_cancelled_as_its_client_closes_loses_nothing(url, space):
    space.write(Doc(n=1))
    async with AsyncSpace.connect(space.name, url) as client:
        taking = asyncio.create_task(client.take(Doc))
        while not client.store.committer._turn.locked():
            await asyncio.sleep(0)
        taking.cancel()
    assert space.take(Doc) == Doc(n=1)


async def test_a_thousand_waiting_takes_ask_the_server_nothing(url):
    async with AsyncSpace.connect(new_id(), url) as space:
        takes = [asyncio.create_task(space.take(Doc, timeout=100)) for _ in range(1000)]
        sent, traffic = -1, space.store.bucket.link._client.stats
        while sent != (sent := traffic["out_msgs"]):  # ends only if a whole second passes in silence
            await asyncio.sleep(1)
        assert (await space.store.bucket.info())["state"]["consumer_count"] == 0
        await space.write_many(Doc(n=n) for n in range(1000))
        assert sorted(doc.n for doc in await asyncio.gather(*takes)) == list(range(1000))


async def test_any_nats_client_can_read_the_bucket(url):
    async with AsyncSpace.connect(new_id(), url) as space:
        await space.write(Doc(n=7))
        client = await nats.connect(url)
        bucket = await client.jetstream().key_value(f"tuplegrid-{space.name}")
        # Not `bucket.keys()`, which finds none if they are still on their way when it counts them.
        prefix = f"$KV.tuplegrid-{space.name}."
        info = await client.jetstream().stream_info(f"KV_tuplegrid-{space.name}", f"{prefix}e.>")
        (key,) = [subject.removeprefix(prefix) for subject in info.state.subjects]
        assert b'{"n":7,"status":"new"}' in (await bucket.get(key)).value
        await client.close()


def test_a_newer_format_is_refused_untouched(url, space):
    space._run(store_of(space).bucket.write([Write("catalog", b'{"format": 2}')]))
    with pytest.raises(Unavailable, match="format 2, and this tuplegrid reads format 1"):
        Space.connect(space.name, url)
    assert space._run(store_of(space).bucket.last("catalog")).data == b'{"format": 2}'


def test_a_refused_connection_does_not_show_the_password(url):
    with pytest.raises(Unavailable, match="Authorization") as refusal:
        Space.connect("any", url.replace("tuplegrid:", "tuplegrid:hunter2"))
    assert "hunter2" not in str(refusal.value)


def test_a_callers_generator_runs_in_the_callers_thread(space):
    space.write_many(Doc(n=threading.get_ident()) for _ in range(1))
    assert space.take(Doc).n == threading.get_ident()
