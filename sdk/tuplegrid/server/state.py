"""The folder in which a local run keeps its space, and the lock that gives it to one process at a time."""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path
from typing import Self

from tuplegrid_space.errors import Invalid
from tuplegrid_space.keys import new_id

DEFAULT_ROOT = Path(".tuplegrid")


class InUse(Invalid):
    pass


class StateFolder:
    def __init__(self, path: Path, patience: float = 2.0) -> None:
        """`patience` allows for the server of a run that has just been killed."""
        self.path = path.absolute()
        self._patience = patience

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.lock = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise Invalid(
                f"cannot keep state in {self.path}: {error.strerror}; name another folder with --state"
            ) from None
        deadline = time.monotonic() + self._patience
        while True:
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return self
            except BlockingIOError:
                if time.monotonic() > deadline:
                    os.close(self.lock)
                    raise InUse(
                        f"another tuplegrid is using {self.path}; stop it, or name another folder with --state"
                    ) from None
                time.sleep(0.02)

    def __exit__(self, *_: object) -> None:
        os.close(self.lock)

    def read(self, name: str) -> str | None:
        file = self.path / name
        return file.read_text().strip() if file.exists() else None

    def write(self, name: str, text: str) -> Path:
        """Whole or not at all, and for this user's eyes only."""
        draft = self.path / f"{name}.new"
        with os.fdopen(os.open(draft, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "w") as file:
            file.write(f"{text}\n")
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(self.path / name)

    def secret(self, name: str) -> str:
        """Random, and the same every time."""
        if not (value := self.read(name)):
            self.write(name, value := new_id() + new_id())
        return value
