"""For tuplegrid's own processes, which never use websockets."""

import importlib
import sys


def import_nats_without_aiohttp() -> None:
    """nats-py imports aiohttp if it can, at a third of a short process's memory and start-up time."""
    if "aiohttp" not in sys.modules:
        sys.modules["aiohttp"] = None  # type: ignore[assignment]
        importlib.import_module("nats")
        del sys.modules["aiohttp"]
