"""The KV bucket that holds one space: gets, scans, atomic batches and purges. It knows nothing of entries.

No read returns a message that tuplegrid did not write.
"""

from __future__ import annotations

import asyncio
import base64
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from tuplegrid_space.errors import Invalid, NoSuchSpace, Unavailable
from tuplegrid_space.foreign import set_aside
from tuplegrid_space.keys import SPACE_NAME, new_id
from tuplegrid_space.link import Link, NoReply, Refused
from tuplegrid_space.messages import HEADER, NEW, Record, Write

BATCH_MESSAGES = 1000
"""What a server allows by default."""
CATALOG = "catalog"
_NO_MESSAGE, _NO_STREAM, _STREAM_EXISTS = 10037, 10059, 10058
_GETS_AT_ONCE = 48  # each can bring 0.7 MB, and a server drops a client that is 64 MB behind
_FLUSH_BYTES = 2**19  # on a slow line, more in the socket would delay pings until the connection seemed dead
_IN_FLIGHT_SECONDS = 0.01
_IDENTITY = "tuplegrid.id"
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # on Linux, the latter stops during a suspend
_DEPOSED_SECONDS = 25.0  # a leader that is cut off steps down within 20


class Found(NamedTuple):
    record: Record
    ours: bool


def check_space_name(name: str) -> str:
    if "@" in str(name):  # it must not be quoted
        raise Invalid("a space's name has no '@'; a server's URL comes after the name")
    if not isinstance(name, str) or not re.fullmatch(SPACE_NAME, name):
        raise Invalid(f"{name!r} is no name for a space: use up to 128 letters, digits, '-' and '_'")
    return name


async def list_spaces(link: Link) -> list[str]:
    names: list[str] = []
    while True:
        page = await link.api("STREAM.NAMES", {"subject": "$KV.*.catalog", "offset": len(names)})
        names += page["streams"] or []
        if not page["streams"] or len(names) >= page["total"]:
            return [
                name.removeprefix(Bucket.STREAM_PREFIX)
                for name in names
                if name.startswith(Bucket.STREAM_PREFIX)
            ]


class Bucket:
    STREAM_PREFIX = "KV_tuplegrid-"

    def __init__(self, link: Link, space: str) -> None:
        self.link = link
        self.space = check_space_name(space)
        self.stream = f"{self.STREAM_PREFIX}{space}"
        self.prefix = f"$KV.{self.stream.removeprefix('KV_')}."
        self.seen = 0
        """The highest sequence number known to be committed."""
        self.config: dict[str, Any] = {}
        self._leader_at = (0, 0)
        """A connection, and how much the leader that answers on it is known to have stored."""
        self._gets = asyncio.Semaphore(_GETS_AT_ONCE)
        self._echo = f"tuplegrid.{space}."
        self._election = f"$JS.EVENT.ADVISORY.STREAM.LEADER_ELECTED.{self.stream}"
        self._clock_offset = time.time() - time.clock_gettime(_CLOCK)

    def now(self) -> float:
        """The server's time, so that deadlines mean the same to clients whose clocks disagree."""
        return time.clock_gettime(_CLOCK) + self._clock_offset

    async def open(self, *, create: bool, transient: bool = False) -> None:
        try:
            await self.info()
        except Refused as error:
            if error.code != _NO_STREAM:
                raise
            if not create:
                known = ", ".join(await list_spaces(self.link)) or "none"
                raise NoSuchSpace(f"there is no space named {self.space!r} (spaces here: {known})") from None
            await self._create(transient)
            await self.link.persist(self._check_created, _DEPOSED_SECONDS)

    async def _check_created(self) -> None:
        try:
            await self.info()
        except Refused as error:  # another client may have been first, and a cluster still be at it
            raise NoReply(str(error)) if error.code == _NO_STREAM else error from None

    async def _create(self, transient: bool) -> None:
        config = {
            "name": self.stream,
            "subjects": [f"{self.prefix}>"],
            "storage": "memory" if transient else "file",
            "num_replicas": int(self.link.address.options.get("replicas", 3 if self.link.clustered else 1)),
            "max_msgs_per_subject": 64,
            "discard": "new",
            "deny_delete": True,
            "allow_rollup_hdrs": True,
            "allow_atomic": True,
            "allow_direct": True,
            "max_consumers": 10_000,
            "metadata": {_IDENTITY: new_id()},
            "republish": {"src": f"{self.prefix}>", "dest": f"{self._echo}>"},
        }
        try:
            await self.link.api(f"STREAM.CREATE.{self.stream}", config)
        except Refused as error:
            if error.code != _STREAM_EXISTS:
                raise

    async def info(self) -> dict[str, Any]:
        """The stream's state. Asking also sets the clock."""
        info: dict[str, Any] = await self.link.api(f"STREAM.INFO.{self.stream}")
        if self.config and _identity(info["config"]) != _identity(self.config):
            # Its sequence numbers have begun again, so all that this client knows would mislead it.
            await self.link.close(problem := f"the space {self.space!r} has been deleted and made anew")
            raise Unavailable(problem)
        self._clock_offset = datetime.fromisoformat(info["ts"]).timestamp() - time.clock_gettime(_CLOCK)
        self.seen, self.config = max(self.seen, info["state"]["last_seq"]), info["config"]
        return info

    async def destroy(self) -> None:
        try:
            await self.link.api(f"STREAM.DELETE.{self.stream}")
        except Refused as error:
            if error.code != _NO_STREAM:  # as after a try whose reply was lost
                raise
        self.config, self.seen = {}, 0

    async def some_keys(self, pattern: str) -> set[str]:
        """Those that the leader has a message for, up to 100,000."""
        info = await self.link.api(f"STREAM.INFO.{self.stream}", {"subjects_filter": self.prefix + pattern})
        return {subject.removeprefix(self.prefix) for subject in info["state"].get("subjects", ())}

    async def last(self, key: str) -> Record:
        """From the leader, so never older than a finished commit. A missing key is a marker at sequence 0."""
        query = {"last_by_subj": self.prefix + key}
        if (found := await self._find(query, key, 0)) and not found.ours:
            await set_aside(self, found.record)
            found = await self._find(query, key, 0)
        return found.record._replace(data=found.record.data * found.ours) if found else Record(key, 0, b"")

    async def next(self, pattern: str, after: int) -> Record | None:
        while (found := await self.next_of_any_writer(pattern, after)) and not found.ours:
            await set_aside(self, found.record)
            after = found.record.seq
        return found.record if found else None

    async def next_of_any_writer(self, pattern: str, after: int) -> Found | None:
        return await self._find({"next_by_subj": self.prefix + pattern, "seq": after + 1}, pattern, after)

    async def _find(self, query: dict[str, Any], pattern: str, after: int) -> Found | None:
        """A deposed leader may answer first, and "there is none" does not say who it is from."""
        give_up = time.monotonic() + _DEPOSED_SECONDS
        while not (message := await self._ask_leader(query)):
            if not self.link.clustered or await self._has_none(pattern, after) or time.monotonic() > give_up:
                return None
            await self.info()
        data = base64.b64decode(message.get("data", ""))
        ours = f"\n{HEADER}:".encode() in base64.b64decode(message.get("hdrs", ""))
        return Found(Record(message["subject"].removeprefix(self.prefix), message["seq"], data), ours)

    async def _has_none(self, pattern: str, after: int) -> bool:
        """By a replica that has all that this client has seen. With a key that matches, a reply says how much."""
        seen, keys = self.seen, [self.prefix + pattern, self.prefix + CATALOG]
        request = msgspec.json.encode({"multi_last": keys, "seq": after + 1, "batch": 2})
        *found, end = await self.link.persist(lambda: self._get_directly(request))
        stored = (end.headers or {}).get("Nats-UpTo-Sequence")
        if not stored:  # over 1,024 keys, or no catalog yet
            return bool((await self.info())["state"]["last_seq"] >= seen)
        self.seen = max(self.seen, int(stored))
        return int(stored) >= seen and all(
            self._found(each).record.key == CATALOG != pattern for each in found
        )

    async def _get_directly(self, query: bytes) -> list[Msg]:
        return await self.link.request(f"$JS.API.DIRECT.GET.{self.stream}", query, more_follow=_is_record)

    async def _ask_leader(self, query: dict[str, Any]) -> dict[str, Any] | None:
        subject, data = f"$JS.API.STREAM.MSG.GET.{self.stream}", msgspec.json.encode(query)

        async def ask() -> Any:
            async with self._gets:
                if self._leader_at[0] < self.link.connection:
                    await self.await_leader(self.seen)
                return await self.link.request_json(subject, data)

        try:
            message: dict[str, Any] = (await self.link.persist(ask))["message"]
        except Refused as error:
            if error.code == _NO_MESSAGE:
                return None
            if error.code == _NO_STREAM:
                raise Unavailable(f"the space {self.space!r} has been deleted") from None
            raise
        self.seen = max(self.seen, message["seq"])
        return message

    async def await_leader(self, seq: int) -> None:
        """Until the server that answers as the leader has stored this much.

        A follower can be ahead of it, and one that has been cut off may not know yet that it is deposed.
        """
        started = time.monotonic()
        while self.link.clustered and self._leader_at < (self.link.connection, seq):
            connection, stored = self.link.connection, (await self.info())["state"]["last_seq"]
            if stored >= seq:
                self._leader_at = max(self._leader_at, (connection, stored))
            elif (waited := time.monotonic() - started) < _DEPOSED_SECONDS:
                await asyncio.sleep(min(0.002 + waited / 4, 0.5))
            else:  # the cluster has lost its last writes
                self.seen = seq = stored

    async def page(self, pattern: str, after: int, limit: int = 1000) -> list[Record]:
        """The next matching messages, oldest first. Only the leader may say that there are none."""
        if limit > 1:
            query = {
                "next_by_subj": self.prefix + pattern,
                "seq": after + 1,
                "batch": limit,
                "max_bytes": 2**20,
            }
            if records := await self._ask_any_replica(query):
                await self.await_leader(records[-1].seq)
                return records
        record = await self.next(pattern, after)
        return [record] if record else []

    async def snapshot(self, pattern: str) -> list[Record]:
        """Every matching key at one moment, which on a cluster may be slightly past."""
        records = await self._ask_any_replica({"multi_last": [self.prefix + pattern]})
        if records is None:  # over 1,024 keys; a batch is as consistent, but slower in a large bucket
            query = {"next_by_subj": self.prefix + pattern, "seq": 1, "batch": 1_000_000}
            records = list({r.key: r for r in await self._ask_any_replica(query) or []}.values())
        return records

    async def _ask_any_replica(self, query: dict[str, Any]) -> list[Record] | None:
        async def ask() -> list[Found] | None:
            *found, end = await self._get_directly(msgspec.json.encode(query))
            status = (end.headers or {}).get("Status")
            if status not in ("204", "404", "413"):
                raise Unavailable(f"JetStream refused a read: {end.headers}")
            if found and status == "404" and "multi_last" in query:
                raise NoReply("a key was removed while the snapshot was read")
            return None if status == "413" else [self._found(message) for message in found]

        found = await self.link.persist(ask)
        if strangers := [record for record, ours in found or () if not ours]:
            for record in strangers:
                await set_aside(self, record)
            found = await self.link.persist(ask)
        return None if found is None else [record for record, ours in found if ours]

    def _found(self, message: Msg) -> Found:
        assert message.headers
        key = message.headers["Nats-Subject"].removeprefix(self.prefix)
        return Found(
            Record(key, int(message.headers["Nats-Sequence"]), message.data), HEADER in message.headers
        )

    async def write(self, writes: Sequence[Write]) -> int:
        """Store all or none, in one try, and return the sequence number of the first."""
        batch, unconfirmed = new_id(), 0
        for number, write in enumerate(writes, 1):
            headers = write.headers(self.prefix)
            if len(writes) > 1:  # a lone message is atomic as it is, and far cheaper than a batch
                headers |= {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(number)}
            if number < len(writes):
                await self.link.publish(self.prefix + write.key, write.data, headers)
                if (unconfirmed := unconfirmed + len(write.data)) > _FLUSH_BYTES:
                    await self.link.flush()
                    unconfirmed = 0
        if len(writes) > 1:
            headers["Nats-Batch-Commit"] = "1"
        last: int = (await self.link.request_json(self.prefix + write.key, write.data, headers))["seq"]
        self.seen = max(self.seen, last)
        return last - len(writes) + 1

    async def write_checked(self, writes: Sequence[Write], patience: float | None = None) -> int:
        """Until the server answers. Returns 0 if it refuses, as it also does once an earlier try is stored."""
        try:
            return await self.link.persist(lambda: self.write(writes), patience)
        except Refused as error:
            error.raise_if_final()
        await asyncio.sleep(_IN_FLIGHT_SECONDS)
        return 0

    async def purge(self, pattern: str, through: int, *, wait: bool = False) -> None:
        """Erase matching messages up to a sequence number. One that is lost is made up for by a sweep."""
        name, query = f"STREAM.PURGE.{self.stream}", {"filter": self.prefix + pattern, "seq": through + 1}
        if wait:
            await self.link.api(name, query)
        else:
            with suppress(NoReply):
                await self.link.publish(f"$JS.API.{name}", msgspec.json.encode(query), reply="_INBOX.unread")

    async def purge_older(self, pattern: str, moment: float) -> None:
        """It goes only by messages that it is shown, since "there is none" may be a deposed leader's answer."""
        subject, since = self.prefix + pattern, datetime.fromtimestamp(moment, UTC)
        if first_kept := await self._ask_leader({"next_by_subj": subject, "start_time": since.isoformat()}):
            await self.purge(pattern, first_kept["seq"] - 1, wait=True)
        elif (last := await self._ask_leader({"last_by_subj": subject})) and (
            datetime.fromisoformat(last["time"]) < since
        ):
            await self.purge(pattern, last["seq"], wait=True)

    def following_the_leader(self) -> AbstractAsyncContextManager[None]:
        """What is asked during an election is never answered, so ask again when it ends."""
        return self.link.subscribed(
            [self._election], lambda _: self.link.stop_waiting("the leader has changed"), lambda: None
        )

    @asynccontextmanager
    async def listening(
        self, patterns: Iterable[str], receive: Callable[[Record, bool], object], missed: Callable[[], object]
    ) -> AsyncIterator[None]:
        """Pass on each matching message as it is stored, and whether it is new. `missed` follows a possible gap."""

        def dispatch(message: Msg) -> None:
            if message.subject == self._election:
                missed()
            elif message.headers and HEADER in message.headers and "Nats-Sequence" in message.headers:
                key = message.subject.removeprefix(self._echo)
                record = Record(key, int(message.headers["Nats-Sequence"]), message.data)
                receive(record, message.headers[HEADER] == NEW)

        async with self.link.subscribed(
            [self._election, *(self._echo + p for p in patterns)], dispatch, missed
        ):
            yield

    @asynccontextmanager
    async def changes(self, patterns: Iterable[str]) -> AsyncIterator[asyncio.Event]:
        """An event that is set when a matching key may have changed. Enter first, then look, then wait."""
        changed = asyncio.Event()
        async with self.listening(patterns, lambda *_: changed.set(), changed.set):
            yield changed


def _identity(config: dict[str, Any]) -> str | None:
    return dict(config.get("metadata", {})).get(_IDENTITY)


def _is_record(message: Msg) -> bool:
    return "Nats-Subject" in (message.headers or ())
