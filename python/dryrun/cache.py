"""Where the parts that are compiled on first use are kept."""

import os
from pathlib import Path

import platformdirs


def folder() -> Path:
    return Path(os.environ.get("DRYRUN_CACHE_DIR") or platformdirs.user_cache_dir("npu-dryrun"))
