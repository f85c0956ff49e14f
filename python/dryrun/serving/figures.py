"""Carries an engine's figures to the report through a file, because engines end by a signal."""

import os
from pathlib import Path
from typing import Any

from dryrun import messages


def save(serving: Any, folder: Path, name: str) -> None:
    draft = folder / f"draft-{os.getpid()}"
    draft.write_bytes(serving.SerializeToString())
    draft.replace(folder / f"serving-{name}")


def add_to(report: Any, folder: Path) -> None:
    for path in sorted(folder.glob("serving-*")):
        report.serving.append(messages.Serving.FromString(path.read_bytes()))
