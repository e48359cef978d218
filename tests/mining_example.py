"""The mining example's input, and the report that plain Python makes of it."""

import re
import sysconfig
from collections import Counter
from pathlib import Path

from support import ROOT

MINING = ROOT / "examples/mining"
TEXTS = [{"text": path.read_text()} for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def check_report(report):
    words = Counter(word for each in TEXTS for word in re.findall(r"[^\W\d_]+", each["text"].casefold()))
    ranked = sorted(words.items(), key=lambda item: (-item[1], item[0]))
    assert report["words"] == dict(ranked[:10])
    assert report["long words"] == dict([item for item in ranked if len(item[0]) >= 12][:10])
    assert sum(report["topics"].values()) == len(TEXTS)
