"""The checker of the fault harness passes a sound history, and names each way of spoiling it."""

import pytest

from chaos.checker import check
from chaos.history import (
    Accepted,
    Attempted,
    Audited,
    Concluded,
    Counted,
    Crashed,
    Fault,
    Finished,
    LeftOver,
    Memory,
    Offered,
    Read,
    Result,
)
from chaos.workloads import ACCOUNTS, KEYS, OPENING_BALANCE

SIZE = 2 * KEYS
RESULTS = [Result(n, stamp=100 + n) for n in range(SIZE)]


def job(*readings, workload="ordered", accepted=SIZE, certain=True, read_at=1, finished=True):
    common = {"workload": workload, "job": "a"}
    yield Offered(size=SIZE, at=0, **common)
    yield Accepted(count=accepted, certain=certain, at=0, **common)
    for number, results in enumerate(readings):
        yield Read(reading=str(number), results=results, at=read_at, **common)
    if finished:
        yield Finished(at=read_at, **common)


def states(counts, last):
    yield from job([Result(n, n, count=count) for n, count in enumerate(counts)], workload="state")
    yield Counted(workload="state", counts=dict.fromkeys(range(KEYS), last))


def transfers(*outcomes, version, extra=0):
    """All are between accounts 0 and 1, at their first version."""
    for id, committed in enumerate(outcomes):
        yield Attempted(id=id, versions={0: 0, 1: 0})
        if committed is not None:
            yield Concluded(id=id, committed=committed)
    yield Audited(accounts=[(n, version * (n < 2), OPENING_BALANCE + extra) for n in range(ACCOUNTS)])


def fault(began, repaired, workload="*"):
    return Fault(name="any", began=began, at=repaired, workload=workload)


@pytest.mark.parametrize(
    ("history", "found"),
    [
        (job(RESULTS), None),
        (job(RESULTS[:5], RESULTS[3:]), None),
        (job(RESULTS[1:]), "lost"),
        (job(RESULTS, workload="fan-out"), "lost"),
        (job(RESULTS[1:], finished=False), "stuck"),
        (job(RESULTS + RESULTS[:1]), "doubled"),
        (job(RESULTS, [Result(0, stamp=1)]), "doubled"),
        (job([Result(0, stamp=999), *RESULTS[1:]]), "misordered"),
        (job(RESULTS, accepted=0), "stored though refused"),
        (job(RESULTS, accepted=0, certain=False), None),
        (job(RESULTS, read_at=16), "slow"),
        ([*job(RESULTS, read_at=30), fault(1, 16)], None),
        ([*job(RESULTS, read_at=30), fault(1, 14)], "slow"),
        ([*job(RESULTS, read_at=30), fault(1, 16, "large")], "slow"),
        (job([Result(n, n % KEYS, count=SIZE) for n in range(SIZE)], workload="gather"), None),
        (
            job([Result(n, n % KEYS, count=KEYS) for n in range(SIZE)], workload="gather"),
            "not gathered as one",
        ),
        (job([Result(n, n, count=SIZE) for n in range(SIZE)], workload="gather"), "not gathered as one"),
        (states([1] * KEYS + [2] * KEYS, last=2), None),
        (states([1] * KEYS + [2] * KEYS, last=3), "miscounted"),
        (states([1] * SIZE, last=2), "miscounted"),
        (transfers(True, False, version=1), None),
        (transfers(None, version=1), None),
        (transfers(True, version=0), "lost"),
        (transfers(True, True, version=2), "doubled"),
        (transfers(False, version=1), "stored though refused"),
        (transfers(version=0, extra=1), "unbalanced"),
        ([Crashed(name="a", last_words="status 1: KeyError")], "crashed"),
        ([LeftOver(names=["b.blob.0"])], "left over"),
        ([Memory(resident={"worker": 1000}, at=at) for at in range(1200)], None),
        ([Memory(resident={"worker": 1000 + at}, at=at) for at in range(1200)], "growing"),
    ],
)
def test_the_checker(history, found):
    assert {violation.kind for violation in check(history).violations} == {found} - {None}
