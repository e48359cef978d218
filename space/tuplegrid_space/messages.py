"""One message of the bucket, as it is read and as it is written."""

from typing import NamedTuple

HEADER, NEW = "Tuplegrid", "new"
"""Every message that tuplegrid writes has this header. Its value tells listeners which entries are new."""


class Record(NamedTuple):
    """One message. With no data it is a marker: its key has been removed."""

    key: str
    seq: int
    data: bytes


class Write(NamedTuple):
    """One message to store, which replaces whatever its key holds. With no data it removes the key."""

    key: str
    data: bytes = b""
    expect: int | None = None
    """The sequence number that the key must be at; 0 if it must not exist."""
    fresh: bool = False
    """The key holds no value, so the server is spared looking for one to replace."""
    new: bool = False
    checked: str = ""
    """The key or filter that `expect` is about, if not this key."""

    def headers(self, prefix: str) -> dict[str, str]:
        # A rollup, and never a TTL or the history limit, is what removes the old value:
        # with either of those, a consumed entry can come back after a server crash.
        headers = {} if self.fresh else {"Nats-Rollup": "sub"}
        if not self.data:
            headers["KV-Operation"] = "PURGE"
        if self.expect is not None:
            headers["Nats-Expected-Last-Subject-Sequence"] = str(self.expect)
        if self.checked:
            headers["Nats-Expected-Last-Subject-Sequence-Subject"] = prefix + self.checked
        headers[HEADER] = NEW if self.new else "-"
        return headers
