"""Search an index that the pipeline wrote: python search.py out/index.jsonl WORD..."""

import json
import math
import sys
from pathlib import Path

from crawl import words


def search(index: Path, query: str, most: int = 5) -> list[dict]:
    wanted = set(words(query))
    with index.open(encoding="utf-8") as lines:
        pages = [
            page | {"terms": {w: page["terms"].get(w, 0) for w in wanted}} for page in map(json.loads, lines)
        ]
    rarity = {
        word: math.log(1 + len(pages) / (1 + sum(bool(p["terms"][word]) for p in pages))) for word in wanted
    }
    hits = [page for page in pages if wanted and all(page["terms"].values())]
    return sorted(hits, key=lambda page: -sum(page["terms"][word] * rarity[word] for word in wanted))[:most]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for hit in search(Path(sys.argv[1]), " ".join(sys.argv[2:])):
        print(f"{hit['url']}\n    {hit['title']!r}")
