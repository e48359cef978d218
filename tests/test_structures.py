"""Shared structures, and continuous queries."""

import asyncio
import io
import itertools
import os
import zipfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handlers import Doc
from support import leftovers, store_of, until
from tuplegrid import AsyncSpace, Conflict, Invalid, Template


def test_a_dictionary_is_a_mutable_mapping(space, other):
    plain, shared = {}, space.dictionary("a.b *")
    for each in (plain, shared):
        each.update({n: [n] for n in range(1500)}, big="x" * 2**20)
        each["1"], each[1.0], each[("a", 1)] = None, "one", {"b": 2}
        del each[7]
        assert (each.setdefault(2, 0), each.setdefault("new", 0), each.pop(3), each.pop(3, 4)) == (
            [2],
            0,
            [3],
            4,
        )
        with pytest.raises(KeyError):
            each[7]
    seen = other.dictionary("a.b *")
    assert (dict(seen.items()), len(seen), "1" in seen, 7 in seen) == (plain, len(plain), True, False)
    assert not space.dictionary("another") and space.count(Template.of()) == 0
    with pytest.raises(Invalid, match="a key is text"):
        shared[object()] = 1
    with pytest.raises(Invalid, match="inside an `update` function"):
        shared.change(0, lambda _: shared[1])
    shared.clear()
    until(lambda: leftovers(space) == [])


def test_changes_to_a_dictionary_are_atomic_from_clients_and_from_the_grid(compute):
    counts = compute.dictionary("counts")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: counts.change("n", lambda n: n + 1, 0), range(100)))
    assert counts.pop("n") == 100
    compute.dataset(range(40)).map(lambda n: counts.change("seen", lambda seen: [*{*seen, n}], [])).count()
    assert sorted(counts.pop("seen")) == list(range(40))


async def test_a_named_barrier_lets_nobody_on_before_all_have_come(url, space):
    passed = []

    async def party():
        async with AsyncSpace.connect(space.name, url) as own:
            for round in range(5):
                passed.append(round)
                await own.barrier("round", 4).wait(60)

    with pytest.raises(TimeoutError):
        space.barrier("round", 4).wait(0.05)
    await asyncio.gather(*(party() for _ in range(4)))
    assert passed == sorted(passed)
    until(lambda: leftovers(space) == [])


def test_a_data_stream_is_a_binary_file(space, other):
    stream, data = space.stream("archive"), os.urandom(9 * 2**20)
    with stream.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("random", data)
        with pytest.raises(FileNotFoundError):
            stream.open()
    with other.stream("archive").open() as file:
        assert zipfile.ZipFile(file).read("random") == data
    for mode, line in [("w", "één\n"), ("a", ""), ("a", "two\n")]:
        with stream.open(mode) as text:
            text.write(line)
    with pytest.raises(KeyError), stream.open("wb") as file, io.TextIOWrapper(file):
        file.write(data)
        raise KeyError
    with pytest.raises(KeyError), stream.open("w") as text:
        text.write("half")
        raise KeyError
    assert stream.open().readlines() == ["één\n".encode(), b"two\n"]
    reader, first, second = stream.open(), stream.open("wb"), stream.open("ab")
    second.write(b"lost")
    first.close()
    with pytest.raises(Conflict):
        second.close()
    with pytest.raises(Conflict):
        reader.read()
    stream.delete()
    overtaken = stream.open("wb")
    overtaken.write(data)
    stream.delete()
    with pytest.raises(Conflict):
        overtaken.close()
    until(lambda: leftovers(space) == [])


@pytest.fixture(scope="module")
def twins(compute):
    plain = np.arange(620 * 1100, dtype=np.int32).reshape(620, 1100)
    yield plain, (shared := compute.matrix("twin", plain))
    shared.delete()


def indexes(length, steps):
    bound = st.none() | st.integers(-length - 5, length + 5)
    return st.integers(-length, length - 1) | st.builds(slice, bound, bound, steps)


@settings(max_examples=40)
@given(
    st.tuples(*(indexes(length, st.sampled_from([None, 3, -1, -7])) for length in (620, 1100))),
    st.tuples(*(indexes(length, st.none()) for length in (620, 1100))),
    st.integers(0, 99),
)
def test_a_matrix_is_indexed_as_numpy_does(twins, read, written, value):
    plain, shared = twins
    plain[written] = shared[written] = plain[written] + value
    np.testing.assert_array_equal(shared[read], plain[read], strict=True)


def test_arrays_and_matrices_have_dataset_views_and_products(compute):
    left, right = np.arange(1400).reshape(700, 2), np.arange(1200.0).reshape(2, 600)
    a, b = compute.matrix("a", left), compute.matrix("b", right)
    np.testing.assert_array_equal(a.multiply(b, into="a"), left @ right, strict=True)
    a = compute.matrix("a")
    assert a.rows().map(sum).collect() == list((left @ right).sum(axis=1))
    assert a.columns().map(sum).collect() == list((left @ right).sum(axis=0))
    with pytest.raises(Invalid, match=r"\(2, 600\).*must be a Matrix of 600 rows"):
        a.multiply(b, into="c")
    with pytest.raises(Invalid, match=r"shape \(3,\) do not fit the shape \(600,\)"):
        a[0] = [1, 2, 3]
    with pytest.raises(Invalid, match="no shape for it"):
        compute.array("c", left)
    zeros = compute.array("zeros", shape=600_000, dtype=np.uint8)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: zeros.__setitem__(249_990 + n, n), range(20)))
    assert zeros.dataset().sum() == sum(range(20))
    for each in (a, b, zeros):
        each.delete()
    with pytest.raises(Conflict, match="deleted"):
        a[0]
    with pytest.raises(Conflict, match="deleted"):
        a[:] = 7


def test_a_query_sees_what_exists_and_what_arrives_once_and_takes_nothing(space, other):
    def running_total(numbers: Iterator[int]):
        return itertools.accumulate(numbers)

    space.write_many(Doc(n=n) for n in range(1000))
    with other.transaction() as transaction, ThreadPoolExecutor() as threads:
        transaction.take(Doc)
        writing = threads.map(lambda n: other.write(Doc(n=n)), range(1000, 1300))
        with space.query(Doc, lambda doc: doc.n, running_total, timeout=60) as totals:
            assert list(itertools.islice(totals, 1300))[-1] == sum(range(1300))
            list(writing)
            other.write(Doc(n=-1))
            assert next(totals) == sum(range(1300)) - 1
        transaction.abort()
    assert len(list(space.query(Doc, timeout=0))) == space.count(Doc) == 1301


async def test_a_query_whose_wait_was_cancelled_does_not_seem_to_have_run_out(url, space):
    async with AsyncSpace.connect(space.name, url) as other, await other.query(Doc) as query:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(query), 0.01)
        with pytest.raises(Invalid, match="was cancelled"):
            await anext(query)


def test_a_query_that_has_ended_listens_no_more_and_closing_one_ends_it(space):
    listening = store_of(space).bucket.link.on_gap
    before = len(listening)
    assert list(space.query(Doc, timeout=0)) == [] and len(listening) == before
    with ThreadPoolExecutor() as threads:
        with space.query(Doc) as query, space.notify(Doc) as listener:
            readers = [threads.submit(list, each) for each in (query, listener)]
            until(lambda: all(reader.running() for reader in readers))
        assert [reader.result(60) for reader in readers] == [[], []]


def test_a_dictionary_refuses_a_number_that_json_lacks(space):
    with pytest.raises(Invalid, match="JSON has no inf"):
        space.dictionary("d")["best"] = [float("inf")]


async def test_an_async_query_takes_async_processors(url, space):
    async def doubled(docs: AsyncIterator[Doc]):
        async for doc in docs:
            yield 2 * doc.n

    space.write(Doc(n=1))
    async with AsyncSpace.connect(space.name, url) as own, await own.query(Doc, doubled, str) as query:
        await own.write(Doc(n=2))
        assert [await anext(query), await anext(query)] == ["2", "4"]
        assert await own.run_sync(lambda sync: sync.array("a", [1, 2])[1]) == 2


def test_an_array_that_has_been_replaced_cannot_delete_its_successor(space):
    old = space.array("a", [1, 2, 3])
    space.array("a", [4, 5])
    with pytest.raises(Conflict, match="replaced"):
        old.delete()
    assert list(space.array("a")[:]) == [4, 5]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_stream_has_one_byte_order_mark(space, encoding):
    for text in "ab":
        with space.stream("text").open("a", encoding) as file:
            file.write(text)
    assert space.stream("text").open().read() == "ab".encode(encoding)
