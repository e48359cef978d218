"""Three no-op tasks in each peer. Each sends the next, and the last pushes to a Redis list."""

import os

REDIS = f"redis://127.0.0.1:{os.environ.get('REDIS_PORT')}"
