"""Something to crawl: serves a folder's Python and HTML files, with a list of them at /urls.jsonl.

python serve.py [FOLDER] [HOST:PORT]     By default, the standard library's sources on loopback.
"""

import json
import sys
import sysconfig
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path != "/urls.jsonl":
            return super().do_GET()
        folder = Path(self.directory)
        paths = (
            file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.suffix in (".py", ".html")
        )
        urls = (
            f"http://{self.headers['Host']}/{quote(str(path))}"
            for path in paths
            if "site-packages" not in path.parts
        )
        body = "".join(json.dumps({"url": url}) + "\n" for url in urls).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        return None

    def log_message(self, *_: object) -> None:
        pass


class Site(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path, address: str) -> None:
        host, _, port = address.rpartition(":")
        super().__init__((host, int(port)), partial(Handler, directory=str(folder)))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else STANDARD_LIBRARY
    Site(folder, sys.argv[2] if sys.argv[2:] else "127.0.0.1:8742").serve_forever()
