"""One connection to NATS: requests, retries and subscriptions.

nats-py's JetStream layer has no batches or batched gets, so requests are made on its core client.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import re
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from tuplegrid_space.address import Address
from tuplegrid_space.errors import Full, Unavailable

T = TypeVar("T")
log = logging.getLogger("tuplegrid")

OLDEST_SERVER = (2, 15, 1)
REQUEST_TIMEOUT = 3.0
_ELECTION_SECONDS = 10.0
_DENIED, _UNAUTHORIZED = "permissions violation", "authorization violation"
_NO_ROOM = (10002, 10023, 10028, 10047, 10077)
_WRONG_SEQUENCE = (10071, 10164)
_BATCH_DROPPED = (10176, 10210)  # it was incomplete; too many are open
_PASSING = (10008, 10039, 10076, 10118, 10167)
"""JetStream has no leader, is shutting down (two codes), has the stream offline, or has a full queue."""


def too_old(version: str) -> str | None:
    """Why a nats-server of this version cannot be used, if it cannot."""
    if tuple(map(int, re.findall(r"\d+", version)[:3])) >= OLDEST_SERVER:
        return None
    return f"is version {version}, and tuplegrid needs {'.'.join(map(str, OLDEST_SERVER))} or later"


class NoReply(Unavailable):
    """The request may or may not have been carried out."""


class Refused(Unavailable):
    """JetStream answered with an error."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(f"JetStream refused: {error.get('description')}")
        self.code: int = error.get("err_code", 0)

    @property
    def is_check(self) -> bool:
        """A sequence check failed, or its key has a write under way."""
        return self.code in _WRONG_SEQUENCE

    def raise_if_final(self) -> None:
        """Unless another try may succeed."""
        self.raise_if_full()
        if not self.is_check and self.code not in _BATCH_DROPPED:
            raise self

    def raise_if_full(self) -> None:
        if self.code in _NO_ROOM:
            raise Full(f"the store is full ({self}); nothing was changed") from None


def _is_passing(error: dict[str, Any]) -> bool:
    return error.get("err_code") in _PASSING or error.get("description") == "store is closed"


class _Client(Client):
    async def _process_err(self, err_msg: str) -> None:
        """After most of a server's errors nats-py would close for good. It is to connect again."""
        if _DENIED in err_msg:
            await super()._process_err(err_msg)
        else:
            await self._process_op_err(nats.errors.Error(err_msg))


@contextmanager
def _keeping_cancellation() -> Iterator[None]:
    """nats-py waits with `wait_for`, which in Python 3.11 drops a cancellation that comes with the result."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    yield
    if task.cancelling() > before:
        raise asyncio.CancelledError


def _unfit(server: dict[str, Any]) -> str | None:
    if not server.get("jetstream"):
        return "runs without JetStream"
    if server["max_payload"] < 2**20:
        return "has a max_payload below its default of 1 MiB, which tuplegrid needs"
    return too_old(server["version"])


class Link:
    def __init__(self, address: Address, patience: float) -> None:
        self.address = address
        self.patience = patience
        """How long a call waits out a lost server before it raises."""
        self.troubled_at = -math.inf
        self.on_gap: list[Callable[[], object]] = []
        """Each is called when subscriptions may have missed messages: on reconnecting, and on closing."""
        self._client = _Client()
        self._connected_at = -math.inf
        self._clock_lead = time.time() - time.monotonic()
        self._inbox = self._client.new_inbox()
        self._tokens = itertools.count()
        self._awaited: dict[str, tuple[asyncio.Future[list[Msg]], list[Msg], Callable[[Msg], bool]]] = {}
        self._last_error: BaseException | None = None
        self._was_admitted = False
        self._denied = ""
        self._closed_because = ""

    async def open(self) -> Link:
        try:
            with _keeping_cancellation():
                await self._connect()
        except asyncio.CancelledError:
            await self.close()
            raise
        return self

    async def _connect(self) -> None:
        try:
            await self._client.connect(
                self.address.servers,
                error_cb=self._on_error,
                disconnected_cb=self._on_disconnect,
                reconnected_cb=self._on_reconnect,
                name="tuplegrid",
                max_reconnect_attempts=1,
                reconnect_time_wait=0.2,  # type: ignore[arg-type]
                ping_interval=3,
                pending_size=0,  # a request that failed must not be sent later from a buffer
                skip_subject_validation=True,
                **self.address.connect_options(),
            )
        except (nats.errors.Error, OSError) as error:
            cause = self._last_error or error
            raise Unavailable(
                f"cannot connect to {self.address}: {str(cause) or 'no NATS server answers there'}"
            ) from None
        self._client.options["max_reconnect_attempts"] = -1  # only the first connection may give up
        if problem := _unfit(self._client._server_info):
            await self.close()
            raise Unavailable(f"nats-server at {self.address} {problem}")
        self._was_admitted = True
        self._bound_stalled_writes()
        await self._client.subscribe(f"{self._inbox}.*", cb=self._on_reply)

    async def close(self, because: str = "") -> None:
        self._closed_because = self._closed_because or because
        with suppress(OSError):
            await self._client.close()
        self._report_gap()  # whoever waits looks again, and learns that it is closed

    def raise_if_closed(self) -> None:
        if self.closed:
            raise Unavailable(self._closed_because or f"the connection to {self.address} is closed")

    def _report_gap(self) -> None:
        for missed in list(self.on_gap):
            missed()

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    @property
    def closed(self) -> bool:
        return self._client.is_closed

    @property
    def connection(self) -> int:
        """How many there were before this one."""
        return self._client.stats["reconnects"]

    @property
    def clustered(self) -> bool:
        return bool(self._client._server_info.get("cluster"))

    @property
    def steady_for(self) -> float:
        """Seconds since the server was last out of reach. Others' silence before that proves nothing."""
        # A machine that has slept was out of reach too. The monotonic clock stood still meanwhile.
        if abs((lead := time.time() - time.monotonic()) - self._clock_lead) > 1:
            self._clock_lead, self.troubled_at = lead, time.monotonic()
        return time.monotonic() - self.troubled_at

    def _bound_stalled_writes(self) -> None:
        """nats-py flushes a dead connection before it tries another server, which TCP allows 15 minutes."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            transport: Any = self._client._transport
            with suppress(OSError, AttributeError):  # it has been lost again
                connection = transport._io_writer.get_extra_info("socket")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 8000)

    async def _on_error(self, error: Exception) -> None:
        # A reset says less than the refusal before it.
        if not (self._last_error and isinstance(error, OSError)):
            self._last_error = error
        log.debug("NATS: %s", error)
        if _DENIED in str(error):  # the server drops the request, which would look like an outage
            self._denied = f" ({error})"
        if _UNAUTHORIZED in str(error).lower() and self._was_admitted:
            self._was_admitted = False
            log.error(
                "%s no longer accepts this client's credentials; restart it with new ones", self.address
            )

    async def _on_disconnect(self) -> None:
        self.troubled_at = time.monotonic()
        self.stop_waiting("the connection was lost")

    def stop_waiting(self, reason: str) -> None:
        """The replies that are awaited will not come."""
        for future, _, _ in self._awaited.values():
            if not future.done():
                future.set_exception(NoReply(reason))

    async def _on_reconnect(self) -> None:
        self.troubled_at = self._connected_at = time.monotonic()
        self._was_admitted = True
        self._bound_stalled_writes()
        self._report_gap()

    async def _on_reply(self, message: Msg) -> None:
        if (awaited := self._awaited.get(message.subject)) and not awaited[0].done():
            future, replies, more_follow = awaited
            replies.append(message)
            if not more_follow(message):
                future.set_result(replies)

    async def publish(
        self, subject: str, data: bytes = b"", headers: dict[str, str] | None = None, reply: str = ""
    ) -> None:
        try:
            await self._client.publish(subject, data, reply, headers)
        except nats.errors.OutboundBufferLimitError:
            raise NoReply("the connection was lost") from None
        except nats.errors.Error as error:
            cause = self._closed_because or self._client.last_error or error
            raise Unavailable(f"cannot use {self.address}: {cause}") from None

    async def flush(self) -> None:
        """Wait until the server has read what is in the socket."""
        try:
            with _keeping_cancellation():
                await self._client.flush(2 * REQUEST_TIMEOUT)  # type: ignore[arg-type]
        except nats.errors.Error:
            raise NoReply("the server does not answer") from None

    async def request(
        self,
        subject: str,
        data: bytes,
        headers: dict[str, str] | None = None,
        more_follow: Callable[[Msg], bool] = lambda _: False,
    ) -> list[Msg]:
        """Ask once."""
        reply = f"{self._inbox}.{next(self._tokens)}"
        future: asyncio.Future[list[Msg]] = asyncio.get_running_loop().create_future()
        self._awaited[reply] = (future, [], more_follow)
        try:
            await self.publish(subject, data, headers, reply)
            async with asyncio.timeout(REQUEST_TIMEOUT):
                replies = await future
        except TimeoutError:
            self.troubled_at = time.monotonic()
            raise NoReply(f"the server does not answer{self._denied}") from None
        finally:
            del self._awaited[reply]
        if not replies[0].data and (replies[0].headers or {}).get("Status") == "503":
            raise NoReply("JetStream does not answer")
        return replies

    async def request_json(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> Any:
        (reply,) = await self.request(subject, data, headers)
        answer = msgspec.json.decode(reply.data)
        if error := answer.get("error"):
            raise NoReply(error.get("description")) if _is_passing(error) else Refused(error)
        return answer

    async def persist(self, attempt: Callable[[], Awaitable[T]], patience: float | None = None) -> T:
        """Repeat a request that is safe to repeat, until it is answered."""
        started = time.monotonic()
        while True:
            try:
                return await attempt()
            except NoReply as error:
                self.troubled_at = time.monotonic()
                waited = self.troubled_at - started
                if waited > (self.patience if patience is None else patience):
                    raise NoReply(f"cannot reach the space at {self.address}: {error}") from None
                if self.clustered and self.troubled_at - max(started, self._connected_at) > _ELECTION_SECONDS:
                    await self._client.force_reconnect()  # this server may be cut off from the others
                await asyncio.sleep(min(0.02 + waited / 4, 0.5))

    async def api(self, name: str, body: object = None) -> Any:
        data = b"" if body is None else msgspec.json.encode(body)
        return await self.persist(lambda: self.request_json(f"$JS.API.{name}", data))

    def new_inbox(self) -> str:
        return self._client.new_inbox()

    @asynccontextmanager
    async def subscribed(
        self,
        subjects: Iterable[str],
        receive: Callable[[Msg], object],
        missed: Callable[[], object],
        drain: bool = False,
    ) -> AsyncIterator[None]:
        """With `drain`, messages that are already on their way at exit are still received."""

        async def deliver(message: Msg) -> None:
            receive(message)

        subscriptions = []
        self.on_gap.append(missed)
        try:
            for subject in subjects:
                # No limit on what is pending: past one, nats-py drops messages.
                subscriptions.append(
                    await self._client.subscribe(
                        subject, cb=deliver, pending_msgs_limit=0, pending_bytes_limit=0
                    )
                )
            yield
        except nats.errors.ConnectionClosedError:
            raise Unavailable(f"the connection to {self.address} is closed") from None
        finally:
            self.on_gap.remove(missed)
            for subscription in subscriptions:
                with suppress(nats.errors.Error):
                    await (
                        subscription.drain()  # type: ignore[no-untyped-call]
                        if drain and self.connected
                        else subscription.unsubscribe()
                    )
