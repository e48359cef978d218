"""What a handler's exception means for its entry, and how it is reported."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

from tuplegrid_space import processors
from tuplegrid_space.cells import column_key
from tuplegrid_space.errors import Misfit, TooLarge
from tuplegrid_worker.context import Reject, Retry
from tuplegrid_worker.protocol import Detail, Fate

_OURS = (str(Path(__file__).parent), processors.__file__)


class Unusable(Reject):
    """An entry or a result that no retry can put right."""


def failure(error: BaseException, argument: Any) -> Detail:
    if isinstance(error, Retry):
        return Detail(Fate.DEFERRED, str(error), after=error.after)
    if isinstance(error, Unusable | Misfit | TooLarge):
        return Detail(Fate.REJECTED, _text(str(error), 1000))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OURS)]
    trace = _text("".join(report.format()), 16_000)
    if isinstance(error, Reject):
        return Detail(Fate.REJECTED, _text(f"rejected: {report}", 1000), trace)
    summary = f"{type(error).__name__}: {report}".removesuffix(": ")
    if isinstance(error, KeyError) and isinstance(argument, dict):
        alike = [
            name for name in argument if column_key(name) == column_key(str(report)) and (name,) != error.args
        ]
        summary += f" (the entry spells it {alike[0]!r})" if alike else ""
    return Detail(Fate.FAILED, _text(summary, 1000), trace)


def _text(text: str, most: int) -> str:
    shortened = text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    return shortened.encode(errors="backslashreplace").decode()
