"""Python imports this as each process of a run starts, so the product needs no switches for these."""

import os
import time

if offset := float(os.environ.get("CHAOS_CLOCK_OFFSET", 0)):
    true_time = time.time
    time.time = lambda: true_time() + offset
    time.time_ns = lambda: int(time.time() * 1e9)

if os.environ.get("CHAOS_UNCHECKED"):
    from tuplegrid_space.messages import Write

    def unchecked(write, prefix, checked=Write.headers):
        return checked(write._replace(expect=None) if write.key.startswith("e.") else write, prefix)

    Write.headers = unchecked
