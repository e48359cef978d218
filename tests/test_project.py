"""What the project says of itself is true."""

import subprocess
import sys

import pytest

from generated import FILES
from pages import follow
from support import ROOT


@pytest.mark.parametrize("name", FILES)
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text() == FILES[name](), "run `make generate`"


PROGRAM = """
from typing import assert_type
from tuplegrid import AsyncSpace, Entry, GridExecutor, Space

class Document(Entry, index=("status",)):
    status: str = "new"
    url: str

async def main(space: Space, other: AsyncSpace) -> None:
    assert_type(space.take(Document.where(status="new"), timeout=5), Document | None)
    assert_type(space.transaction().take_many(Document), list[Document])
    assert_type(await other.read(Document.where(url="a")), Document | None)
    assert_type(next(space.notify(Document)), Document)
    assert_type(GridExecutor(space).submit(len, "a").result(), int)
    assert_type(space.dataset(range(3)).map(str).group_by(len).collect(), list[tuple[int, list[str]]])
    assert_type(space.dataset(Document).take(1), list[Document])
    space.write(Document(url=1))  # type: ignore[arg-type]
"""


def test_the_api_is_typed(tmp_path):
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "-c", PROGRAM],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("page", ["quickstart", "dataflow", "datasets", "celery", "backup"])
def test_the_docs_work_as_written(shell, page):
    follow(page, shell)
