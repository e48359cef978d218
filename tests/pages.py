"""Follows a page of the docs word for word."""

import re
import socket
import subprocess
import sys
from pathlib import Path

from support import ROOT, until

SERVES = "# serves until Ctrl-C"


def follow(page, shell):
    """Each block that starts with a file's name is saved. Each command is run, and prints what the page shows."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        text = (
            (ROOT / f"docs/{page}.md")
            .read_text()
            .replace("127.0.0.1:8080", f"127.0.0.1:{probe.getsockname()[1]}")
        )
    for content, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", text, re.DOTALL):
        (shell.folder / name).write_text(content)
    steps = steps_in(text)
    assert any(shown for _, shown in steps)
    serving = next((position for position, (command, _) in enumerate(steps) if SERVES in command), len(steps))
    run_steps(steps[:serving], shell)
    if serving < len(steps):
        shell.start(
            steps[serving][0].removeprefix("tuplegrid").removesuffix(SERVES), stdout=subprocess.DEVNULL
        )
        until(lambda: ("serving" if " run " in steps[serving][0] else "metrics") in shell.log())
        run_steps(steps[serving + 1 :], shell)


def steps_in(text):
    """Each command, with what it prints."""
    return re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", text, re.MULTILINE)


def run_steps(steps, shell):
    """In one shell, so that variables last."""
    script = "".join(f"{command}\necho '<end>'\n" for command, _ in steps)
    env = shell.env | {"PATH": f"{Path(sys.executable).parent}:{shell.env['PATH']}"}
    printed = subprocess.check_output(["bash", "-ec", script], cwd=shell.folder, env=env, text=True).split(
        "<end>\n"
    )
    for (command, shown), output in zip(steps, printed[:-1], strict=True):
        assert not shown or output.strip() == shown.strip(), command
