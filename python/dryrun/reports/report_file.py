"""Reads the report that `--json` wrote."""

import json
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from dryrun import _core, messages
from dryrun.errors import SetupError

_LARGEST_FILE = 256 * 2**20
_LARGEST_FIGURE = 2**60
_REPORT_FIELDS = ("fits", "device", "ranks", "compilations")
_RANK_FIELDS = ("peak_allocated_bytes", "peak_reserved_bytes", "headroom_bytes", "fits")


def read(path: Path) -> Any:
    """Fields that a later release added under the same format version are skipped."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > _LARGEST_FILE:
        raise SetupError(f"{path} is over 256 MiB, which no report is")
    try:
        return _parse(json.loads(content), path)
    except (ValueError, RecursionError, json_format.ParseError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise SetupError(f"{path} is damaged, or is not a dryrun report: {cause}") from error


def _parse(fields: Any, path: Path) -> Any:
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int | float) or not version >= 1:
        raise ValueError("it has no format_version that is a number from 1 up")
    if version > _core.REPORT_FORMAT_VERSION:
        raise SetupError(
            f"{path} has report format {version}, and this dryrun reads up to "
            f"{_core.REPORT_FORMAT_VERSION}; upgrade npu-dryrun"
        )
    # JSON can escape half of a character, on which protobuf's parser fails with no cause.
    json.dumps(fields, ensure_ascii=False).encode()
    report = json_format.ParseDict(fields, messages.Report(), ignore_unknown_fields=True)
    # Protobuf would take a lost field for zero.
    _require(fields, _REPORT_FIELDS)
    for rank in fields["ranks"]:
        _require(rank, _RANK_FIELDS)
    _check_figures(report)
    return report


def _require(fields: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if fields.get(name) is None:
            raise ValueError(f"{name} is missing")


def _check_figures(message: Any) -> None:
    for field, content in message.ListFields():
        single = isinstance(content, int | float | str) or hasattr(content, "ListFields")
        for value in [content] if single else content:
            if field.message_type:
                _check_figures(value)
            elif field.type == field.TYPE_INT64:
                signed = field.name in ("headroom_bytes", "saved_bytes")
                if abs(value) > _LARGEST_FIGURE or (value < 0 and not signed):
                    raise ValueError(f"{field.name} is {value}")
