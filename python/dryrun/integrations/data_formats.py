"""HDF5 and Parquet, whose files native code opens. Under simulate() nothing else would see it."""

import os
from typing import Any

from dryrun import files
from dryrun.patching import SAFETY, Wrap, Wrapper


def _open_hdf5(
    original: Wrapper, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    if isinstance(name, str | os.PathLike):
        if mode == "r":
            name = files.readable(name)
        else:
            name = files.writable(name, checkpoint=False, keeps_content=mode != "w")
    return original(file, name, mode, *args, **kwargs)


def _is_local(path: Any, kwargs: dict[str, Any]) -> bool:
    return (
        isinstance(path, str | os.PathLike)
        and "://" not in str(path)
        and not kwargs.get("filesystem")
    )


def _write_parquet(original: Wrapper, writer: Any, where: Any, *args: Any, **kwargs: Any) -> Any:
    place = files.writable(where, checkpoint=False) if _is_local(where, kwargs) else where
    return original(writer, place, *args, **kwargs)


def _read_parquet(original: Wrapper, source: Any, *args: Any, **kwargs: Any) -> Any:
    return original(
        files.readable(source) if _is_local(source, kwargs) else source, *args, **kwargs
    )


PATCHES = [
    Wrap(SAFETY, "h5py._hl.files:File.__init__", _open_hdf5, when=files.misses_native_code),
    Wrap(
        SAFETY,
        "pyarrow.parquet.core:ParquetWriter.__init__",
        _write_parquet,
        when=files.misses_native_code,
    ),
    Wrap(SAFETY, "pyarrow.parquet.core:read_table", _read_parquet, when=files.misses_native_code),
]
