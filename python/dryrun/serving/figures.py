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
    # An engine has tried its largest batch, and makes no larger one.
    for note in [each for each in report.typed_notes if each.code == "inputs_varied"]:
        if report.serving:
            report.notes[:] = [line for line in report.notes if not line.endswith(note.text)]
            report.typed_notes.remove(note)
