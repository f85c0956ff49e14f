"""Downloads of weights from any Hub: range requests read the headers, and the file is hollow."""

import contextlib
import io
import re
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from dryrun import files, runs
from dryrun.files import disk
from dryrun.integrations import hollow_files

# Sends a GET for the file with these extra headers. Gives a streamed response of requests or httpx.
Get = Callable[[dict[str, str]], contextlib.AbstractContextManager[Any]]

# Smaller archives hold such things as training arguments and random states, whose values matter.
_SMALLEST_HOLLOW_ARCHIVE = 2**23
_OTHER_WEIGHTS = (".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".pdparams", ".tflite")
_FIRST_READ = 2**16


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", *hollow_files.ARCHIVE_SUFFIXES, *_OTHER_WEIGHTS))


def serve_hollow(repo: str, name: str, path: Path, size: int | None, get: Get) -> bool:
    """Makes the job see a hollow file at `path`. If false, the caller must really download it."""
    if not is_weights(name):
        return False
    if hollow_files.is_hollow(path):
        return True
    run, suffix = runs.current(), Path(name).suffix
    remote = _RemoteFile(get, size)
    if run.options.compute and _set_size(name, remote.size()) <= run.compute_limit:
        return False
    if suffix != ".safetensors" and remote.size() < _SMALLEST_HOLLOW_ARCHIVE:
        return False
    draft = run.scratch / uuid.uuid4().hex
    try:
        if suffix in _OTHER_WEIGHTS:
            raise hollow_files.FormatError(f"{suffix} files cannot be made hollow")
        hollow_files.copy(io.BufferedReader(remote, _FIRST_READ), suffix, draft)
    except hollow_files.FormatError as error:
        draft.unlink(missing_ok=True)
        run.note("whole_download", f"{repo}/{name} had to be downloaded whole: {error}.")
        return False
    # The cache seems to hold the file, and really stays without it.
    target = files.private_file(path)
    with files.bypassed():
        disk.move(str(draft), str(target))
    run.record_diversion("download", f"{repo}/{name}")
    return True


def _set_size(name: str, size: int) -> int:
    """Of all the shards that a file is one of, if they are like it."""
    shards = re.search(r"\d+-of-(\d+)", name)
    return size * (int(shards[1]) if shards else 1)


class _RemoteFile(io.RawIOBase):
    def __init__(self, get: Get, size: int | None) -> None:
        self._get, self._size, self._position = get, size, 0

    def size(self) -> int:
        if self._size is None:
            self._fetch(0, 1)
        return self._size or 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = self.size() if whence == io.SEEK_END else (0, self._position)[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = self._position + len(buffer)
        end = end if self._size is None else min(end, self._size)
        data = self._fetch(self._position, end) if self._position < end else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, end: int) -> bytes:
        wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with self._get(wanted) as response:
            response.raise_for_status()
            # A server that ignores ranges sends no such header.
            span = response.headers.get("Content-Range", "")
            total = span.rpartition("/")[2] or response.headers.get("Content-Length", "")
            if total.isdigit():
                self._size = int(total)
            first = 0 if span else start
            if first > _SMALLEST_HOLLOW_ARCHIVE:
                raise hollow_files.FormatError("the server does not answer range requests")
            chunks = getattr(response, "iter_bytes", None) or response.iter_content
            return _take(chunks(_FIRST_READ), first + end - start)[first:]


def _take(chunks: Iterable[bytes], count: int) -> bytes:
    """Stops early, since a server that ignores ranges sends the whole file."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) >= count:
            break
    return bytes(data[:count])
