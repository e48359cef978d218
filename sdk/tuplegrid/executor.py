"""A concurrent.futures.Executor whose workers are the grid's."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

from tuplegrid_space.compute.master import Master, result_of
from tuplegrid_space.compute.shipping import ship
from tuplegrid_space.entry import Fields
from tuplegrid_space.errors import Invalid
from tuplegrid_space.sync import Space
from tuplegrid_space.tasks import when_there_is_room
from tuplegrid_worker.execute import call_each

T = TypeVar("T")
P = ParamSpec("P")

_CHUNKS = 512
"""`map` makes about this many tasks: enough to even out skew, few enough to cost nothing."""
_CALLS_A_COMMIT, _BYTES_A_COMMIT = 2000, 4 * 2**20


def _has_state(function: object) -> bool:
    """Besides its globals."""
    match function:
        case None | str() | bytes() | int() | float():
            return False
        case partial():
            return any(map(_has_state, (function.func, *function.args, *function.keywords.values())))
        case FunctionType():
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            return bool(function.__closure__) or any(map(_has_state, defaults))
        case BuiltinFunctionType():
            return not isinstance(function.__self__, ModuleType)
    return True


class _GridFuture(Future[T]):
    def __init__(self, withdraw: Callable[[], bool]) -> None:
        super().__init__()
        self._withdraw = withdraw

    def cancel(self) -> bool:
        """Succeeds only if the call could be taken back before a worker had locked or finished it."""
        return self.cancelled() or (not self.done() and self._withdraw())

    def mark_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()


class GridExecutor(Executor):
    def __init__(self, space: Space, *, submitter: str | None = None, **attributes: Any) -> None:
        """Usage is accounted to `submitter`. Stages can choose calls by it and by `attributes`, in their `take`."""
        self._space = space
        self._master = space.run_async(lambda inner: Master(inner, submitter, **attributes).start())
        self._ids = itertools.count()
        self._futures: dict[int, _GridFuture[Any]] = {}
        self._unsent: dict[int, tuple[Callable[..., Any], str]] = {}
        self._changed = threading.Condition()
        self._sending = threading.RLock()
        self._closing = False
        self._broken: BrokenExecutor | None = None
        self._threads = [
            threading.Thread(target=self._serve, args=[duty], daemon=True)
            for duty in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        id = next(self._ids)
        future: _GridFuture[T] = _GridFuture(partial(self._withdraw, id))
        # A worker keeps a function from one call to the next, but unpickles each call's arguments anew.
        function, given = (operator.call, (fn, *args)) if _has_state(fn) else (fn, args)
        try:
            arguments = ship((given, kwargs))
        except Exception as error:
            future.set_exception(error)
            return future
        with self._changed:
            if self._broken or self._closing:
                raise self._broken or RuntimeError("cannot schedule new futures after shutdown")
            self._futures[id], self._unsent[id] = future, (function, arguments)
            self._changed.notify_all()
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
    ) -> Iterator[T]:
        if chunksize is not None and chunksize < 1:
            raise Invalid(f"chunksize must be 1 or more, not {chunksize}")
        calls = list(zip(*iterables, strict=False))
        size = chunksize or max(1, len(calls) // _CHUNKS)
        chunks = (calls[start : start + size] for start in range(0, len(calls), size))
        return itertools.chain.from_iterable(super().map(partial(call_each, fn), chunks, timeout=timeout))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._withdraw(None)
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for thread in self._threads if wait else ():
            thread.join()

    def _on_loop(self, call: Coroutine[Any, Any, T]) -> T:
        return self._space.run_async(lambda _: call)

    def _withdraw(self, id: int | None) -> bool:
        with self._sending:  # so that a call is either here or in the space
            with self._changed:
                ids = [
                    each
                    for each in (list(self._unsent) if id is None else [id])
                    if self._unsent.pop(each, None)
                ]
            if (id is None or not ids) and self._futures:
                ids += self._on_loop(self._master.withdraw(id))
        for each in ids:
            if future := self._futures.pop(each, None):
                future.mark_cancelled()
        return bool(ids)

    def _serve(self, duty: Callable[[], None]) -> None:
        try:
            duty()
        except Exception as error:
            with self._changed:
                self._broken = BrokenExecutor(f"the executor lost its job in the space: {error}")
                self._closing = True
                self._unsent.clear()
                self._changed.notify_all()
            for id in list(self._futures):
                self._fail(id, self._broken)

    def _fail(self, id: int, error: BaseException) -> None:
        if future := self._futures.pop(id, None):
            future.set_exception(error)

    def _send(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._closing)
                if not self._unsent:
                    return
            room = int(min(self._on_loop(self._master.room()), _CALLS_A_COMMIT))
            with self._sending:
                if calls := list(self._encode_next(room)):
                    # Raising Full would also fail the calls whose results can make room.
                    self._on_loop(when_there_is_room(partial(self._master.send, calls)))

    def _encode_next(self, most: int) -> Iterator[Any]:
        shipped: dict[int, str] = {}
        with self._changed:
            calls, size = list(itertools.islice(self._unsent.items(), most)), 0
        for number, (function, arguments) in calls:
            if size > _BYTES_A_COMMIT or not self._unsent.pop(number, None):
                return
            try:
                if id(function) not in shipped:
                    shipped[id(function)] = ship(function)
                call = self._master.call(number, shipped[id(function)], arguments)
            except Exception as error:
                self._fail(number, error)
            else:
                size += len(call)
                yield call

    def _receive(self) -> None:
        while self._futures or not self._closing:
            for outcome in self._on_loop(self._master.receive(wait=bool(self._futures))):
                self._conclude(outcome)
            with self._changed:
                self._changed.wait_for(lambda: self._futures or self._closing, timeout=5)
        self._on_loop(self._master.end())

    def _conclude(self, outcome: Fields) -> None:
        if not (future := self._futures.pop(outcome["id"], None)):
            return
        try:
            result = result_of(outcome)
        except BaseException as error:
            future.set_exception(error.with_traceback(None))
        else:
            future.set_result(result)
