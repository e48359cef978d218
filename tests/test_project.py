"""What the project says of itself is true."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from generated import FILES
from support import ROOT, until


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


@pytest.mark.parametrize("page", ["quickstart", "dataflow", "datasets", "celery"])
def test_the_docs_work_as_written(shell, page):
    """Each block that starts with a file's name is saved. Each command is run, and prints what the page shows."""
    text = (ROOT / f"docs/{page}.md").read_text()
    for content, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", text, re.DOTALL):
        (shell.folder / name).write_text(content)
    env, exports = shell.env | {"PATH": f"{Path(sys.executable).parent}:{shell.env['PATH']}"}, ""
    commands = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", text, re.MULTILINE)
    assert commands
    for command, shown in commands:
        if "# serves until" in command:
            shell.start(command.partition("#")[0].removeprefix("tuplegrid"))
            until(lambda: "serving" in shell.log())
        elif command.startswith("export"):
            exports += f"{command}\n"
        else:
            printed = subprocess.check_output(
                ["sh", "-ec", exports + command], cwd=shell.folder, env=env, text=True
            )
            assert not shown or printed == shown
