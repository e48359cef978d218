"""Spreads the run's entries over its time, making up for outages. It is in a file, since clients get killed."""

import json
import time

_SMALLEST_JOB, _LARGEST_JOB = 250, 10_000


class Quota:
    def __init__(self, folder):
        self._path = folder / "quota.json"

    def set(self, entries, seconds):
        self._write({"entries": entries, "seconds": seconds, "began": time.monotonic(), "accepted": 0})

    def add(self, accepted):
        quota = self._read()
        self._write(quota | {"accepted": quota["accepted"] + accepted})

    def next_size(self):
        quota = self._read()
        due = quota["entries"] * (time.monotonic() - quota["began"]) / quota["seconds"]
        return int(min(max(due - quota["accepted"], _SMALLEST_JOB), _LARGEST_JOB))

    def is_met(self):
        quota = self._read()
        return quota["accepted"] >= quota["entries"]

    def _read(self):
        return json.loads(self._path.read_text())

    def _write(self, quota):
        (draft := self._path.with_suffix(".new")).write_text(json.dumps(quota))
        draft.replace(self._path)
