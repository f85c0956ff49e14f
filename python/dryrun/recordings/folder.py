"""The files of one profiler folder, as torch_npu.profiler writes them."""

import collections
import csv
import dataclasses
import decimal
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from dryrun.errors import SetupError

KERNELS = "kernel_details.csv"
BLOCKS = "operator_memory.csv"
MODULES = "npu_module_mem.csv"
TOTALS = "memory_record.csv"
MIB = 2**20

_DTYPES = {
    "FLOAT": "float32",
    "BF16": "bfloat16",
    "DOUBLE": "float64",
    **{
        name.upper(): name
        for name in (
            *("float16", "bfloat16", "float32", "bool", "complex64", "complex128"),
            *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        )
    },
}
_MISSING = ("", "N/A")
# Beyond any size, and any time in microseconds since 1970.
_LARGEST = 2**56

T = TypeVar("T")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    # PyTorch's name, or empty if it has none.
    dtype: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.elements * (int(bits[0]) // 8 if bits else 1)


class Kernel(NamedTuple):
    name: str
    type: str
    # Times of day are in nanoseconds.
    start: int
    seconds: float
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class Block(NamedTuple):
    """What an allocator granted, which can be more than was asked for."""

    operator: str
    bytes: int
    allocated: int
    released: int | None
    # All that its allocator had handed out, this block included.
    total_bytes: int | None

    @property
    def is_canns(self) -> bool:
        """Whether it is from CANN's own memory, which PyTorch's allocator never sees."""
        return self.operator.startswith("cann::")


@dataclasses.dataclass(frozen=True)
class Recording:
    folder: Path
    # In the order of time, without collectives.
    kernels: list[Kernel]
    blocks: list[Block]
    # The most that each of CANN's modules held. APP is PyTorch's allocator.
    modules: dict[str, int]
    # The same for the components of memory_record.csv. There, APP is the whole process.
    totals: dict[str, int]
    cann: float | None


class _Row:
    def __init__(self, cells: dict[str, str]) -> None:
        self._cells = cells

    def text(self, column: str) -> str:
        return self._cells.get(_plain(column), "").strip()

    def optional(self, column: str, scale: int) -> int | None:
        return None if self.text(column) in _MISSING else self.number(column, scale)

    def number(self, column: str, scale: int) -> int:
        text = self.text(column)
        if not re.fullmatch(r"\d+(\.\d*)?([eE]-\d\d?)?", text) or float(text) > _LARGEST:
            raise ValueError(f"{column} is {text!r}, which is not a number as the profiler writes")
        return round(decimal.Decimal(text) * scale)

    def tensors(self, side: str) -> tuple[Tensor, ...]:
        shapes, dtypes = (self.text(f"{side} {part}") for part in ("Shapes", "Data Types"))
        if shapes == "N/A" or dtypes in _MISSING:
            return ()
        if not re.fullmatch(r'"*[-\d,; ]*"*', shapes):
            raise ValueError(f"{side} Shapes is {shapes!r}, which is no list of shapes")
        return tuple(
            Tensor(
                tuple(int(size) for size in shape.split(",") if size.strip()),
                _DTYPES.get(dtype.strip().upper().removeprefix("DT_"), ""),
            )
            for shape, dtype in zip(shapes.strip('"').split(";"), dtypes.split(";"), strict=False)
        )


def _plain(column: str) -> str:
    return "".join(column.lower().split())


def _read(path: Path, needed: list[str], parse: Callable[[_Row], T]) -> Iterator[T]:
    if not path.exists():
        return
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.reader(file, strict=True)
            lines = (line for line in reader if any(cell.strip() for cell in line))
            header = [_plain(column) for column in next(lines, [])]
            if missing := [column for column in needed if _plain(column) not in header]:
                raise SetupError(
                    f"{path} has no column '{missing[0]}'; give the file as the profiler wrote it, "
                    "with the header first and commas between the columns"
                )
            devices = set()
            for line in lines:
                if len(line) != len(header):
                    raise ValueError(f"it has {len(line)} cells, and the header {len(header)}")
                row = _Row(dict(zip(header, line, strict=True)))
                devices.add(row.text("Device_id"))
                if len(devices - {""}) > 1:
                    raise ValueError("a second card begins here; record one card in each process")
                yield parse(row)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text") from error
    except (ValueError, csv.Error) as error:
        raise SetupError(f"{path}, line {reader.line_num}: {error}") from error


def _kernel(row: _Row) -> Kernel | None:
    if row.text("Accelerator Core") in ("HCCL", "COMMUNICATION") or row.text("Name")[:4] == "hcom":
        return None
    return Kernel(
        row.text("Name"),
        row.text("Type"),
        row.number("Start Time(us)", 1000),
        row.number("Duration(us)", 1000) / 1e9,
        row.tensors("Input"),
        row.tensors("Output"),
    )


def _block(row: _Row) -> Block | None:
    allocated = row.optional("Allocation Time(us)", 1000)
    # A block from before the recording has only its release.
    if allocated is None:
        return None
    return Block(
        row.text("Name"),
        row.number("Size(KB)", 1024),
        allocated,
        row.optional("Release Time(us)", 1000),
        row.optional("Allocation Total Allocated(MB)", MIB),
    )


def _peaks(path: Path) -> dict[str, int]:
    column = "Total Reserved(MB)"
    peaks: dict[str, int] = collections.defaultdict(int)
    for name, size in _read(
        path, ["Component", column], lambda row: (row.text("Component"), row.optional(column, MIB))
    ):
        peaks[name] = max(peaks[name], size or 0)
    return dict(peaks)


def _info_files(folder: Path) -> list[Path]:
    above = [folder.resolve().parent] if folder.resolve().name == "ASCEND_PROFILER_OUTPUT" else []
    return [path for each in (folder, *above) for path in sorted(each.glob("profiler_info*.json"))]


def _cann(folder: Path) -> float | None:
    for path in _info_files(folder):
        try:
            info = json.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read {path}: {error}") from error
        version = str(info.get("cann_version")) if isinstance(info, dict) else ""
        if release := re.match(r"\d\d?\.\d", version):
            return float(release[0])
    return None


def find(path: Path) -> list[Path]:
    """The folders of tables at or under `path`: a profiler writes one for each rank and cycle."""
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise SetupError(f"{path} {problem}; give the folder that the profiler wrote")
    if folders := sorted(table.parent for table in path.rglob(KERNELS)):
        return folders
    raise SetupError(
        f"there is no {KERNELS} under {path}; if the recording is raw or a database, "
        "export it as text with torch_npu.profiler.profiler.analyse"
    )


def files(folder: Path) -> list[Path]:
    """All that `read` may open."""
    return [*(folder / name for name in (KERNELS, BLOCKS, MODULES, TOTALS)), *_info_files(folder)]


def read(folder: Path) -> Recording:
    kernels = _read(folder / KERNELS, ["Name", "Type", "Start Time(us)", "Duration(us)"], _kernel)
    needed = ["Name", "Size(KB)", "Allocation Time(us)", "Release Time(us)"]
    blocks = _read(folder / BLOCKS, needed, _block)
    return Recording(
        folder,
        sorted(filter(None, kernels), key=lambda kernel: kernel.start),
        sorted(filter(None, blocks), key=lambda block: block.allocated),
        _peaks(folder / MODULES),
        _peaks(folder / TOTALS),
        _cann(folder),
    )
