"""What the project says of itself is true."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from generated import FILES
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


def test_the_quickstart_works_as_written(shell):
    """Each block that starts with a file's name is saved, and each `tuplegrid run` and test is run."""
    page = (ROOT / "docs/quickstart.md").read_text()
    for content, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", page, re.DOTALL):
        (shell.folder / name).write_text(content)
    shell.env["PATH"] = f"{Path(sys.executable).parent}:{shell.env['PATH']}"
    commands = re.findall(r"^\$ ((?:printf|tuplegrid run .*--input|pytest).*)$", page, re.MULTILINE)
    subprocess.run(["sh", "-ec", "\n".join(commands)], cwd=shell.folder, env=shell.env, check=True)
    assert sorted(result["words"] for result in shell.output()) == [2, 3]
