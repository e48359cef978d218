"""Local classes and functions mean on the grid what they mean here. Its workers cannot import this module."""

import datetime
import sys
from typing import Annotated, Generic, TypeVar

import msgspec
import pytest

from tuplegrid import Entry, GridExecutor, Invalid

T = TypeVar("T")
RATE = 1


class Price:
    def __init__(self, amount):
        self.amount = amount

    def total(self):
        return self.amount * RATE


class Box(msgspec.Struct, Generic[T], frozen=True):
    content: T


class Word(Entry, frozen=True, rename="camel", index=("plain_text",)):
    plain_text: str
    size: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "plain_text", self.plain_text.lower())

    def worth(self):
        return (self.size - NOTHING.size) * RATE


NOTHING = Word(plain_text="")


class Quote(Word, kind="Citation"):
    on: Box[datetime.date]
    replies: tuple["Quote", ...] = ()


def test_a_class_that_comes_back_is_not_altered_and_each_call_sees_the_globals_of_its_time(
    compute, monkeypatch
):
    def totals():
        return Price(10).total(), Word(plain_text="", size=10).worth()

    with GridExecutor(compute) as pool:
        assert {type(price) for price in pool.map(Price, range(100))} == {Price}
        assert pool.submit(totals).result() == (10, 10)
        monkeypatch.setattr(sys.modules[__name__], "RATE", 2)
        assert totals() == pool.submit(lambda: totals()).result() == (20, 20)


def test_an_entry_class_keeps_its_types_options_and_checks(compute):
    day = Box(datetime.date(2020, 1, 2))
    quote = Quote(plain_text="a", on=day, replies=(Quote(plain_text="b", on=day),))
    compute.write(quote)
    assert compute.dataset([0]).map(lambda _: compute.take(Word.where(plain_text="a")) == quote).sum() == 1
    words = compute.dataset(["A", "a"], partition_size=2).map(lambda text: Word(plain_text=text))
    assert words.frequencies().collect() == [(Word(plain_text="a"), 2)]
    with pytest.raises(Invalid, match=">= 0"):
        compute.dataset([-1]).map(lambda size: Word(plain_text="", size=size)).write()
    assert compute.count(Word) == 0


def test_a_functions_state_does_not_pass_to_the_next_action(compute):
    seen = set()
    unseen = compute.dataset([1, 1, 2], partition_size=3).filter(lambda n: n not in seen and not seen.add(n))
    assert [unseen.count() for _ in range(5)] == [2] * 5


def test_a_shared_structure_can_come_back_from_the_grid(compute):
    compute.dictionary("d")["key"] = 1
    (returned,) = compute.dataset(["d"]).map(lambda name: compute.dictionary(name)).collect()
    assert returned["key"] == 1
