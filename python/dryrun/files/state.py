"""What the processes of a job share about its files. It is on disk, so it outlasts any of them.

bindings/preload/file_layer.cc reads and writes the same folder.
"""

import dataclasses
import os

# Names the folder to every descendant.
VARIABLE = "DRYRUN_FILES"


@dataclasses.dataclass(frozen=True)
class State:
    """Holds lists of strings, each in a file of its name, with a zero byte after every string.

    allowed      the paths of --allow-writes
    exempt       real folders that get neither protection nor a place in the report
    checkpoints  what a saver wrote
    private      files that never stay, and belong to no checkpoint
    changed      allowed files that the Python layer let change
    layers       under the kernel's view, pairs of a folder and the folder with its changes
    refusal      why there is no kernel view
    """

    folder: str

    def add(self, name: str, *entries: str) -> None:
        file = os.open(f"{self.folder}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, b"".join(os.fsencode(entry) + b"\0" for entry in entries))
        finally:
            os.close(file)

    def read(self, name: str) -> list[str]:
        try:
            with open(f"{self.folder}/{name}", "rb") as file:
                return [os.fsdecode(entry) for entry in file.read().split(b"\0")[:-1]]
        except FileNotFoundError:
            return []

    @property
    def layers(self) -> dict[str, str]:
        entries = self.read("layers")
        return dict(zip(entries[::2], entries[1::2], strict=True))

    @property
    def started_ns(self) -> int:
        """By the clock that dates files, which lags behind the system's."""
        return os.stat(f"{self.folder}/allowed").st_mtime_ns
