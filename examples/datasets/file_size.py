"""The total size of the files of one type: a query, a sum in each partition, and a sum of those.

python file_size.py FOLDER .py
"""

import sys
from pathlib import Path

from tuplegrid import Entry, Space
from tuplegrid.testing import local_grid


class File(Entry, index=("suffix",)):
    path: str
    suffix: str
    size: int


def describe(space: Space, folder: Path) -> None:
    paths = filter(Path.is_file, folder.rglob("*"))
    space.write_many(File(path=str(path), suffix=path.suffix, size=path.stat().st_size) for path in paths)


def total_size(space: Space, suffix: str) -> int:
    return space.dataset(File.where(suffix=suffix)).map(lambda file: file.size).sum()


if __name__ == "__main__":
    with local_grid() as space:
        describe(space, Path(sys.argv[1]))
        print(total_size(space, sys.argv[2]))
