"""What each Python process of a job leaves in the job's folder, however it ends."""

import contextlib
import dataclasses
import json
import os
import time
from pathlib import Path


@dataclasses.dataclass
class Place:
    """A process's rank. Processes that a rank starts have its place too."""

    # The same for all ranks of one world.
    cluster: str
    cards: int
    rank: int
    # False for a rank that runs only because a chosen one needs its values.
    reported: bool = True
    # The ranks that ran when this one started.
    simulated: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Record:
    """Its files share a stem; bindings/python/last_words.h lists those that the core writes."""

    stem: str
    pid: int
    # For the report.
    name: str
    place: Place | None = None
    # A fork starts with a copy of its parent's card.
    is_forked: bool = False
    # A worker of multiprocessing that its parent ends without waiting for it.
    is_daemon: bool = False
    # `python -c`, by which scripts find out what is installed.
    is_one_liner: bool = False
    has_framework: bool = False
    at_step_limit: bool = False
    # Part of a serving engine that has started. It ends by being stopped.
    serves: bool = False
    # It has no end of its own, so the whole job may be stopped too.
    awaits_stop: bool = False
    # Whether its interpreter got to the end, and left `.report`.
    concluded: bool = False
    outcome: int = 0
    error: str = ""
    # The outcome and error to use if it exits with 0, since `sys.last_value` was then not fatal.
    ending_without_error: tuple[int, str] = (0, "")
    # The host's cards that it sees, if a variable lists them.
    visible_cards: str = ""
    # A launcher's, by code: the text, and whether it is a warning.
    notes: dict[str, tuple[str, bool]] = dataclasses.field(default_factory=dict)
    # A launcher's: the processes that it stopped, because a rank had failed.
    stopped: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def new(cls, job: Path, name: str) -> "Record":
        return cls(f"{job}/processes/{time.monotonic_ns():020}-{os.getpid()}", os.getpid(), name)

    def file(self, ending: str) -> Path:
        return Path(f"{self.stem}.{ending}")

    def save(self) -> None:
        # The job's supervisor says so if a full disk has lost it a record.
        with contextlib.suppress(OSError):
            draft = self.file(f"draft{time.monotonic_ns()}")
            draft.write_text(json.dumps(dataclasses.asdict(self)))
            draft.replace(self.file("json"))

    @property
    def used_card(self) -> bool:
        return self.file("used").exists()

    @property
    def matters(self) -> bool:
        """Whether the verdict would be wrong without it, unlike a helper that the job may kill."""
        is_own_program = not (self.is_forked or self.is_daemon or self.is_one_liner)
        return self.used_card or (is_own_program and self.has_framework)


def read_all(job: Path) -> list[Record]:
    """In the order in which the processes started."""
    records = []
    for path in sorted(job.glob("processes/*.json")):
        record = Record(**(fields := json.loads(path.read_bytes())))
        record.place = fields["place"] and Place(**fields["place"])
        records.append(record)
    return records
