"""Serve a folder on loopback, crawl it with `tuplegrid run`, and search the index: python demo.py [FOLDER]"""

import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

from search import search
from serve import STANDARD_LIBRARY, Site

HERE = Path(__file__).parent


def demo(folder: Path, out: Path) -> int:
    site = Site(folder, "127.0.0.1:0")
    threading.Thread(target=site.serve_forever, daemon=True).start()
    out.mkdir(exist_ok=True)
    urls, index = out / "urls.jsonl", out / "index.jsonl"
    urllib.request.urlretrieve(f"http://127.0.0.1:{site.server_port}/urls.jsonl", urls)

    # --fresh, because the site is on another port each time, and an earlier run's URLs lead nowhere.
    command = [
        "run",
        HERE / "pipeline.yaml",
        "--input",
        urls,
        "--output",
        index,
        "--state",
        out / "state",
        "--fresh",
    ]
    print("$ tuplegrid", *command, flush=True)
    if status := subprocess.call([sys.executable, "-m", "tuplegrid", *command]):
        return status
    print(f"\n$ {sys.executable} {HERE / 'search.py'} {index} priority queue")
    for hit in search(index, "priority queue"):
        print(f"{hit['url']}\n    {hit['title']!r}")
    return 0


if __name__ == "__main__":
    sys.exit(demo(Path(sys.argv[1]) if sys.argv[1:] else STANDARD_LIBRARY, HERE / "out"))
