"""A text miner: what texts are about, and which words they use most."""

import re
from collections import Counter
from collections.abc import Iterator

from tuplegrid import Context

TOPICS = {
    "networks": {"socket", "http", "host", "port", "url"},
    "files": {"file", "path", "directory", "read", "write"},
    "numbers": {"float", "integer", "decimal", "digits", "round"},
}


def tidy(document: dict) -> dict:
    return {"text": document["text"].casefold()}


def tokenize(document: dict) -> dict:
    return {"words": Counter(re.findall(r"[^\W\d_]+", document["text"]))}


def classify(document: dict) -> dict:
    scores = {topic: sum(document["words"].get(word, 0) for word in words) for topic, words in TOPICS.items()}
    return {"topic": max(scores, key=scores.__getitem__) if any(scores.values()) else "other"}


def count(documents: list[dict], context: Context) -> dict:
    """A local sum, for `rank` to finish."""
    total: Counter[str] = Counter()
    for document in documents:
        total.update({w: n for w, n in document["words"].items() if len(w) >= context.params["shortest"]})
    return {"words": total}


def rank(counts: Iterator[dict], context: Context) -> dict:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each["words"])
    ranked = sorted(total.items(), key=lambda item: (-item[1], item[0]))
    return {"title": context.params["title"], "top": dict(ranked[: context.params["top"]])}


def report(findings: Iterator[dict]) -> dict:
    sections: dict[str, dict] = {"topics": Counter()}
    for finding in findings:
        if "topic" in finding:
            sections["topics"][finding["topic"]] += 1
        else:
            sections[finding["title"]] = finding["top"]
    return sections
