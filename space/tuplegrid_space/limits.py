"""Every limit that users can meet. docs/reference.md is generated from here."""

from typing import NamedTuple

from tuplegrid_space.errors import TooLarge

MIB = 2**20


class Limit(NamedTuple):
    what: str
    most: int
    unit: str = ""

    def show(self, amount: int) -> str:
        if self.unit == "bytes" and amount % MIB == 0:
            return f"{amount // MIB:,} MiB"
        return f"{amount:,} {self.unit}".strip()

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise TooLarge(f"{self.what} is {self.show(amount)}; the limit is {self.show(self.most)}")


ENTRY_SIZE = Limit("the size of an entry as JSON", 256 * MIB, "bytes")
NESTING = Limit("the nesting of an entry", 200, "levels")
COMMIT_ENTRIES = Limit("the number of entries written in one commit", 2_000_000)
COMMIT_SIZE = Limit("the size of the entries written in one commit", 1024 * MIB, "bytes")
COMMIT_KEYS = Limit("the number of separate takes, reads and entries over 512 KiB in one commit", 900)
KIND_LENGTH = Limit("the length of a kind's name", 200, "bytes")
INDEXED_FIELDS = Limit("the number of a kind's indexed fields", 16)
CATALOG_SIZE = Limit(
    "the size of a space's catalog of stages and of kinds with an index or bases", 10**6, "bytes"
)
REQUEST_SIZE = Limit("the size of an HTTP request", 64 * MIB, "bytes")
GROUPED_SIZE = Limit("the size of one job's entries in a gather stage with `by`", 400 * MIB, "bytes")
PARTITION_SIZE = Limit("the size of one item, line or bucket of keys in a dataset", 180 * MIB, "bytes")
STAGES = Limit("the number of stages in a Pipeline, with those of nested ones", 64)
PIPELINE_DEPTH = Limit("the nesting of Pipelines", 8, "levels")
STAGE_SIZE = Limit("the size of a stage as JSON, with its params", 60_000, "bytes")
SPEC_SIZE = Limit("the size of a Pipeline file", MIB, "bytes")
SPEC_NODES = Limit("the number of values in a Pipeline file, with its YAML aliases expanded", 100_000)
