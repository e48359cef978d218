"""Download pages, count their words, and write a search index. Each handler is a plain function."""

import math
import re
from collections import Counter
from functools import cache
from html.parser import HTMLParser

import aiohttp

from tuplegrid import Context, Reject


@cache
def http() -> aiohttp.ClientSession:
    return aiohttp.ClientSession()


async def download(page: dict, context: Context) -> dict:
    async with http().get(page["url"], headers={"User-Agent": context.params["userAgent"]}) as response:
        if response.status in (404, 410):
            raise Reject(f"{page['url']} does not exist")  # no retry would help
        response.raise_for_status()
        text = await response.text(errors="replace")
        return {"url": page["url"], "html": response.content_type == "text/html", "text": text}


def index(page: dict) -> dict:
    text = Prose.of(page["text"]) if page["html"] else page["text"]
    title = next((line.strip(" #\"'") for line in text.splitlines() if words(line)), "")
    return {"url": page["url"], "title": title[:80], "counts": Counter(words(text))}


def write(page: dict) -> dict:
    """One line of the index: each word's weight in the page, scaled so that long pages do not win."""
    weights = {word: 1 + math.log(count) for word, count in page["counts"].items()}
    length = math.hypot(*weights.values())
    terms = {word: round(weight / length, 5) for word, weight in weights.items()}
    return {"url": page["url"], "title": page["title"], "terms": terms}


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]{3,30}", text.lower())


class Prose(HTMLParser):
    """The text of an HTML page, without its scripts and styles."""

    parts: list[str]

    @classmethod
    def of(cls, html: str) -> str:
        parser = cls()
        parser.parts = []
        parser.feed(html)
        return " ".join(parser.parts)

    def handle_data(self, data: str) -> None:
        if not self.cdata_elem:
            self.parts.append(data)
