"""Runs the grid under faults, in a network namespace of its own, and judges the history."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaos.checker import check
from chaos.history import read_history
from chaos.run import run
from tuplegrid.server.binary import find_server


def parse_options():
    parser = argparse.ArgumentParser("chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--entries", type=int, default=20_000)
    parser.add_argument("--minutes", type=float, default=0.4)
    parser.add_argument("--only", default="", help="a regular expression for the names of the faults")
    parser.add_argument("--unchecked", action="store_true", help="remove the sequence check; it must show")
    parser.add_argument("--keep", action="store_true", help="keep the history and logs of a run that passes")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def isolate():
    find_server()  # it may have to be downloaded
    as_root = ["--map-root-user"] if os.getuid() else []
    os.execvp("unshare", ["unshare", *as_root, "--net", *sys.orig_argv, "--isolated"])


def summarize(verdict):
    yield f"{verdict.faults.total():,} faults"
    for name, count in verdict.faults.most_common():
        yield f"{count:>11,}  {name}"
    yield f"{verdict.acknowledged.total():,} entries acknowledged"
    for name, seconds in verdict.slowest.items():
        yield f"{verdict.acknowledged[name]:>11,}  {name:<10} resumed within {seconds:4.1f} s"
    for role, (early, late) in verdict.memory.items():
        yield f"memory of the largest {role}: {early / 2**20:.0f} MiB, later {late / 2**20:.0f} MiB"
    yield f"{len(verdict.violations):,} violations"
    shown = Counter()
    for kind, workload, detail in verdict.violations:
        shown[kind, workload] += 1
        if shown[kind, workload] <= 3:
            yield f"  {kind} ({workload}): {detail}"


def main():
    options = parse_options()
    if not options.isolated:
        isolate()
    if any(Path("/proc/net/route").read_text().splitlines()[1:]):
        sys.exit("this network namespace is in use, and a run needs an empty one")
    folder, started = Path(tempfile.mkdtemp(prefix="tuplegrid-chaos-")), time.monotonic()
    print(f"seed {options.seed}; the history and logs are in {folder}, and stay if the run fails", flush=True)
    run(options, folder)
    verdict = check(read_history(folder))
    print(*summarize(verdict), f"{time.monotonic() - started:.0f} s", sep="\n")
    if options.unchecked:
        if not any(violation.kind == "doubled" for violation in verdict.violations):
            sys.exit("the checker did not notice that the sequence check was gone")
        print("as it must, the checker noticed that the sequence check was gone")
    elif verdict.violations:
        sys.exit(1)
    elif verdict.acknowledged.total() < options.entries:
        sys.exit(f"the run did not reach {options.entries:,} entries")
    if not options.keep:
        shutil.rmtree(folder)


main()
