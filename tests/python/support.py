"""The checkout's folder, and a way to run the command as a user would."""

import dataclasses
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclasses.dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    # From --json, if `run` was used and wrote one.
    report: dict | None = None


class Shell:
    """Starts processes in an empty folder."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, source, name="script.py"):
        (self.folder / name).write_text(textwrap.dedent(source))
        return name

    def python(self, *arguments, **variables):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def dryrun(self, *arguments, **variables):
        return self.python("-m", "dryrun", *arguments, **variables)

    def run(self, source, *options, **variables):
        """`dryrun run` on a script's text."""
        report = self.folder / "report.json"
        report.unlink(missing_ok=True)
        result = self.dryrun("run", "--json", report, *options, self.write(source), **variables)
        result.report = json.loads(report.read_text()) if report.exists() else None
        return result
