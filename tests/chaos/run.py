"""One run, from an empty folder to a complete history."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from chaos.faults import CALM_SECONDS, KINDS, OF_SERVERS, plan
from chaos.grid import Grid
from chaos.history import Audited, Counted, Fault, LeftOver, Loaded, Recorder
from chaos.quota import Quota
from chaos.transfers import Account
from chaos.workloads import ACCOUNTS, OPENING_BALANCE, STATE, TRANSFERS
from support import all_keys, store_of, until

_DRAIN_SECONDS, _CLEAR_UP_SECONDS = 60, 75
_PERMANENT = ("catalog", "r.folded")


def run(options, folder):
    record, seconds = Recorder(folder, "harness"), options.minutes * 60
    with Grid(folder, record, {"CHAOS_UNCHECKED": "1" * options.unchecked}) as grid:
        grid.space.write_many(Account(number=n, balance=OPENING_BALANCE) for n in range(ACCOUNTS))
        Quota(folder).set(options.entries, seconds)
        grid.start_load()
        until(lambda: all(member.ports() for member in grid.having("worker", "client")), every=0.2)
        began = time.monotonic()
        _inflict_all(grid, plan(options.seed, options.faults, seconds, options.only), seconds, record)
        with suppress(AssertionError):
            until(Quota(folder).is_met, timeout=seconds / 5, every=1)
        record(Loaded, began=began)
        grid.stop("client", _DRAIN_SECONDS)
        _audit(grid.space, record)
        if not options.unchecked:
            grid.stop("worker", _DRAIN_SECONDS)
            with suppress(AssertionError):
                until(lambda: not _left_over(grid.space), _CLEAR_UP_SECONDS, every=1)
            record(LeftOver, names=_left_over(grid.space))


def _inflict_all(grid, faults, seconds, record):
    calm_until = 0

    def inflict_on_servers(fault):
        """One at a time, also when the one before took longer than planned."""
        nonlocal calm_until
        time.sleep(max(calm_until - time.monotonic(), 0))
        inflict(fault)
        calm_until = time.monotonic() + CALM_SECONDS

    def begin(fault):
        if fault.name in OF_SERVERS:
            return in_turn.submit(inflict_on_servers, fault)
        return at_once.submit(inflict, fault)

    def inflict(fault):
        began = time.monotonic()
        with KINDS[fault.name].inflict(grid, random.Random(fault.seed)) as workload:
            time.sleep(fault.seconds)
        record(Fault, workload=workload, name=fault.name, began=began)

    started, sampled, begun = time.monotonic(), 0, []
    with ThreadPoolExecutor(32) as at_once, ThreadPoolExecutor(1) as in_turn:
        while (elapsed := time.monotonic() - started) < seconds or len(begun) < len(faults):
            begun += [begin(fault) for fault in faults[len(begun) :] if fault.start <= elapsed]
            if elapsed > sampled + 5:
                sampled = elapsed
                grid.sample_memory()
            time.sleep(0.05)
    for fault in begun:
        fault.result()


def _audit(space, record):
    accounts = []
    while account := space.take_if_exists(Account, timeout=_DRAIN_SECONDS):
        accounts.append((account.number, account.version, account.balance))
    record(Audited, workload=TRANSFERS, accounts=accounts)
    states = space.dictionary(f"{STATE}/s0")
    record(Counted, workload=STATE, counts={key: state["count"] for key, state in states.items()})
    states.clear()


def _left_over(space):
    store = store_of(space)
    space._run(store.committer.retire())
    consumers = space._run(store.bucket.link.api(f"CONSUMER.NAMES.{store.bucket.stream}"))["consumers"]
    keys = [key for key in all_keys(space) if key not in _PERMANENT]
    counts = [f"a count of {n} in {cell}" for cell, n in space._run(store.census())._total.counts.items()]
    return [*keys, *counts, *(f"the consumer {name}" for name in consumers or [])]
