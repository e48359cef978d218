"""Code that runs on the grid: how it travels, the master that submits it, and datasets."""

import sys
from typing import Literal

CALL_KIND = "Call"
"""What a master writes, and a stage with `execute` takes."""
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

running_in: Literal["client", "handler", "execute"] = "client"
"""What this process is. A runner sets it."""
