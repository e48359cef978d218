"""How often each word occurs in some files.

python word_count.py 'texts/**/*.txt'
"""

import sys
from collections import Counter

from tuplegrid import Space
from tuplegrid.testing import local_grid


def count_words(space: Space, files: list[str]) -> Counter[str]:
    return Counter(dict(space.dataset(files=files).flat_map(str.split).frequencies()))


if __name__ == "__main__":
    with local_grid() as space:
        for word, count in count_words(space, sys.argv[1:]).most_common(10):
            print(count, word)
