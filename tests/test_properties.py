"""Keys and matching for any value, and the real space against a model of it."""

import re
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from handlers import Doc, Pdf
from tuplegrid import Is, Space
from tuplegrid_space.filing import expiry_mark, mark_time, wake_mark
from tuplegrid_space.keys import name_token, new_id, token_name, value_token
from tuplegrid_space.template import matches

scalars = (
    st.sampled_from([None, True, False, 0, 1, 1.0, -1, "1", "true", "", "*", "a.b"])
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=1), inner, max_size=2),
    max_leaves=3,
)
is_token = re.compile(r"[A-Za-z0-9_/=-]+").fullmatch


@given(values, values)
@settings(max_examples=1000)
def test_two_values_share_a_token_exactly_when_they_match(one, other):
    assert is_token(value_token(one))
    assert len(value_token(one)) <= 33
    assert matches({"field": {"eq": one}}, {"field": one})
    assert (value_token(one) == value_token(other)) == matches({"field": {"eq": one}}, {"field": other})


def test_tokens_are_typed():
    assert (
        len({value_token(value) for value in ["1", 1, True, "true", None, "null", "", [1], "x" * 10**6]}) == 9
    )


@given(st.text(min_size=1))
def test_a_name_comes_back_from_its_token(name):
    assert is_token(name_token(name))
    assert token_name(name_token(name)) == name


@given(st.floats(0.001, 1e8))
def test_a_delay_ends_on_time_after_few_wakings_and_an_expiry_is_never_early(delay):
    now = 1.7e9
    due, wakings = now + delay, 0
    assert mark_time(expiry_mark(due, now)) >= due
    while now < due:
        now, wakings = mark_time(wake_mark(due, now)), wakings + 1
        assert wakings <= 9
    assert now <= due + 0.125


docs = st.builds(
    lambda cls, n, status: cls(n=n, status=status),
    st.sampled_from([Doc, Pdf]),
    st.integers(0, 3),
    st.sampled_from(["a", "b.*"]),
)
questions = st.tuples(
    st.sampled_from([Doc, Pdf]), st.none() | st.sampled_from(["a", "b.*"]), st.none() | st.integers(0, 3)
)


def template(question):
    cls, status, least = question
    return cls.where(**({"status": status} if status else {}), **({"n": Is.ge(least)} if least else {}))


def identity(doc):
    return type(doc), doc.status, doc.n


def matching(bag, question):
    cls, status, least = question
    return Counter(
        {
            doc: count
            for doc, count in (+bag).items()
            if issubclass(doc[0], cls) and status in (None, doc[1]) and doc[2] >= (least or 0)
        }
    )


def test_the_space_behaves_as_a_multiset_with_one_open_transaction(url):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            name = new_id()
            self.clients = [Space.connect(name, url, transient=True) for _ in range(2)]
            self.free, self.held, self.unwritten, self.tx = Counter(), Counter(), Counter(), None

        def teardown(self):
            for client in self.clients:
                client.close()

        @rule(
            client=st.integers(0, 1), entries=st.lists(docs, max_size=6), copies=st.sampled_from([1, 1, 90])
        )
        def write_many(self, client, entries, copies):
            self.clients[client].write_many(entries * copies)
            self.free.update(map(identity, entries * copies))

        @rule(client=st.integers(0, 1), question=questions, limit=st.sampled_from([1, 2, 300]))
        def take_many(self, client, question, limit):
            taken = Counter(map(identity, self.clients[client].take_many(template(question), limit)))
            assert taken <= matching(self.free, question)
            assert taken.total() == min(limit, matching(self.free, question).total())
            self.free -= taken

        @rule(client=st.integers(0, 1), question=questions)
        def look(self, client, question):
            space, expected = self.clients[client], matching(self.free, question)
            found = space.read(template(question))
            assert identity(found) in expected if found else not expected
            assert Counter(map(identity, space.contents(template(question)))) == expected
            assert space.count(template(question)) == expected.total()

        @rule(question=questions, entry=docs)
        def take_and_write_in_the_transaction(self, question, entry):
            self.tx = self.tx or self.clients[0].transaction()
            found = self.tx.take(template(question))
            if not found:
                assert not matching(self.free + self.unwritten, question)
            elif self.unwritten[identity(found)]:
                self.unwritten[identity(found)] -= 1
            else:
                assert identity(found) in matching(self.free, question)
                self.free[identity(found)] -= 1
                self.held[identity(found)] += 1
            self.tx.write(entry)
            self.unwritten[identity(entry)] += 1

        @precondition(lambda self: self.tx)
        @rule(commit=st.booleans())
        def end_the_transaction(self, commit):
            (self.tx.commit if commit else self.tx.abort)()
            self.free += self.unwritten if commit else self.held
            self.held, self.unwritten, self.tx = Counter(), Counter(), None

        @invariant()
        def the_census_is_exact(self):
            assert self.clients[1].count(Doc) == self.free.total()

    run_state_machine_as_test(Machine, settings=settings(max_examples=40, stateful_step_count=30))
