"""Saves each probe the seconds that importing PyTorch and its libraries takes.

A probe writes down the installed modules that it imports. Its parent reads along and imports them
too, so later probes, forked from the parent, find them loaded. The user's own modules are never
loaded ahead, because they may read the value that varies.
"""

import contextlib
import dataclasses
import importlib
import importlib.machinery
import json
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from dryrun import session

_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")
_SHIPPED = (sysconfig.get_path("stdlib"), str(Path(session.__file__).parent))


def _is_installed(file: str) -> bool:
    return file.startswith(_SHIPPED) or any(folder in file for folder in _PACKAGE_FOLDERS)


def _origin(name: str, path: Sequence[str] | None = None) -> str:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    return (spec and spec.origin) or ""


class Witness:
    """In the probe. It is an import finder that finds nothing."""

    def __init__(self, log: Path) -> None:
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND)
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        self._write("import", name, _origin(name) if path is None else "")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # Libraries read variables such as HF_HOME when they load, so programs set them first.
        if event == "os.putenv":
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if not _is_installed(frame.f_code.co_filename):
                self._write("set", *map(os.fsdecode, arguments))

    def _write(self, *entry: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._log, json.dumps(entry).encode() + b"\n")


class Follower(contextlib.ExitStack):
    """In the parent. It imports inside a dry run, as the probe does, which ends with the block."""

    def __init__(self, log: BinaryIO, options: session.Options, own_package: str | None) -> None:
        super().__init__()
        self._log = log
        self._unread = b""
        self._options = dataclasses.replace(options, cards=None, ranks=None)
        self._own_package = own_package
        self._run: session.Run | None = None
        self._shared = {name for name in sys.modules if "." not in name}

    def catch_up(self) -> None:
        *lines, self._unread = (self._unread + self._log.read()).split(b"\n")
        for action, name, value in map(json.loads, lines):
            if name in sys.modules and action == "import":
                continue
            self._run = self._run or self.enter_context(session.simulate(self._options))
            if action == "set":
                self._run.set_variable(name, value)
            else:
                self._import(name, value)

    def _import(self, name: str, origin: str) -> None:
        package = name.partition(".")[0]
        if package == self._own_package:
            return
        # The program may have put a copy of its own ahead of the installed one.
        if origin and _is_installed(origin) and origin == _origin(name):
            self._shared.add(name)
        if package in self._shared:
            # Libraries try optional imports that fail.
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
