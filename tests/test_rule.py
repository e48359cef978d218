"""The scaling rule, on a virtual clock."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuplegrid_operator.rule import Bounds, Memory, Observation, decide
from tuplegrid_worker.pipeline import RetryPolicy
from tuplegrid_worker.retry import next_delay

BOUNDS = Bounds(max=20)


def wanted(bounds=BOUNDS, **seen):
    return decide(bounds, Observation(at=0, **seen), Memory()).replicas


@pytest.mark.parametrize(
    ("seen", "replicas"),
    [
        ({"depth": 0}, 0),
        ({"depth": 4}, 4),
        ({"depth": 1000}, 20),
        ({"depth": 1000, "not_due": 1000}, 1),
        ({"depth": 1000, "calls": 100, "busy_seconds": 0.5}, 5),
        ({"depth": 4, "calls": 1, "busy_seconds": 600}, 4),
        ({"depth": 1000, "replicas": 2, "held_back": True}, 2),
    ],
)
def test_it_goes_straight_to_the_size_that_the_work_needs(seen, replicas):
    assert wanted(**seen) == replicas


def test_slots_batches_and_rate_limits_bound_what_entries_can_fill():
    assert (
        wanted(replace(BOUNDS, concurrency=32), depth=33) == wanted(replace(BOUNDS, batch=32), depth=33) == 2
    )
    assert wanted(replace(BOUNDS, rate_limit=2), depth=1000, calls=1, busy_seconds=1) == 3


def test_a_quick_stage_grows_when_every_slot_is_stuck():
    quick = {"depth": 100, "calls": 1e6, "busy_seconds": 1, "replicas": 1, "ready": 1, "busy_slots": 1}
    assert wanted(**quick) == 1 < wanted(**quick, longest=0.3)


def test_spare_replicas_go_after_the_idle_time_even_under_a_new_scaler():
    memory, replicas, history = Memory(), 5, []
    for second in range(62):
        decision = decide(BOUNDS, Observation(at=second, depth=0, replicas=replicas), memory)
        memory, replicas = decision.memory, decision.replicas
        history.append(replicas)
    assert history == [5] * 60 + [0] * 2


def test_a_full_queue_grows_until_more_replicas_bring_no_more_and_says_so():
    memory, replicas, calls = Memory(), 1, 1.0
    for second in range(100):
        calls += 1000 * min(replicas, 4)  # the store, say, allows no more
        seen = Observation(
            second, 10_000, replicas=replicas, ready=replicas, calls=calls, busy_seconds=calls / 1e6
        )
        decision = decide(replace(BOUNDS, max=100), seen, memory)
        memory, replicas = decision.memory, decision.replicas
    assert (replicas, decision.note) == (8, "more replicas brought no more throughput")


@given(
    st.lists(
        st.tuples(st.integers(0, 12_000), st.integers(0, 20), st.integers(0, 500), st.booleans()), max_size=40
    )
)
def test_it_never_drops_work_or_leaves_its_bounds(steps):
    memory, replicas, calls = Memory(), 0, 0
    for step, (depth, busy, done, held_back) in enumerate(steps):
        busy, calls = min(busy, replicas, depth), calls + done
        seen = Observation(
            step * 20,
            depth,
            replicas=replicas,
            ready=replicas,
            busy_replicas=busy,
            held_back=held_back,
            calls=calls,
            busy_seconds=calls / 50,
        )
        decision = decide(BOUNDS, seen, memory)
        assert max(busy, depth > 0) <= decision.replicas <= min(BOUNDS.max, max(replicas, depth))
        assert depth <= seen.low or decision.replicas >= replicas
        memory, replicas = decision.memory, decision.replicas


def test_the_default_retries_outlast_a_two_minute_outage():
    policy = RetryPolicy()
    assert sum(next_delay(policy, made) for made in range(1, policy.attempts)) > 120
    assert next_delay(policy, policy.attempts) is None
