"""What the user asked to run: a Python script or module, or any other command."""

import dataclasses
import importlib.machinery
import importlib.util
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from dryrun.errors import SetupError

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_CANNOT_EXECUTE = 127


@dataclasses.dataclass(frozen=True)
class Program:
    command: Sequence[str]
    # Set for the command, over those that it inherits.
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def find(cls, module: str | None, arguments: Sequence[str]) -> "Program":
        if module is not None:
            if not _module_exists(module):
                raise SetupError(f"no module named {module}")
            return cls.python("-m", module, *arguments)
        if len(arguments) == 1 and _is_shell_line(arguments[0]):
            return cls(["bash", "-c", arguments[0]])
        words, variables = list(arguments), {}
        while words and _ASSIGNMENT.match(words[0]) and not os.access(words[0], os.F_OK):
            name, _, variables[name] = words.pop(0).partition("=")
        if not words:
            raise SetupError("give a script or a command to run, or -m MODULE")
        return cls([*_how_to_start(words[0], variables), *words[1:]], variables)

    @classmethod
    def python(cls, *arguments: str) -> "Program":
        return cls([sys.executable, *arguments])

    @property
    def python_arguments(self) -> Sequence[str]:
        """From the script or the -m on, if this is our own interpreter with no other flag."""
        name, *rest = self.command
        is_plain = name == sys.executable and rest and (rest[0] == "-m" or rest[0][:1] != "-")
        return rest if is_plain else ()

    @property
    def files(self) -> list[str]:
        """Those that an output must not overwrite."""
        return list(self.command[:2])

    def mentions(self, text: str) -> bool:
        values = (*self.command, *_inherited().values(), *self.variables.values())
        return any(text in value for value in values)

    def with_value(self, text: str, value: str) -> "Program":
        """Replaces `text` in the arguments and the variables, inherited ones included."""
        inherited = {name: old for name, old in _inherited().items() if text in old}
        variables = {**inherited, **self.variables}
        return Program(
            [word.replace(text, value) for word in self.command],
            {name: old.replace(text, value) for name, old in variables.items()},
        )

    def execute(self) -> NoReturn:
        """Replaces this process, which was forked for the purpose."""
        # Python ignores these, and a program must not inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(self.command[0], list(self.command), {**os.environ, **self.variables})
        except OSError as error:
            print(f"dryrun: cannot run {self.command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(_CANNOT_EXECUTE)


def _inherited() -> dict[str, str]:
    """Without the variables that only quote a command line."""
    quoting = ("PYTEST_CURRENT_TEST", "SUDO_COMMAND")
    return {name: value for name, value in os.environ.items() if name not in quoting}


def _on_path(name: str, variables: Mapping[str, str]) -> bool:
    folders = [variables.get("PATH", ""), *os.get_exec_path(), str(Path(sys.executable).parent)]
    return shutil.which(name, path=os.pathsep.join(folders)) is not None


def _is_shell_line(text: str) -> bool:
    return len(text.split()) > 1 and not os.access(text, os.F_OK)


def _how_to_start(name: str, variables: Mapping[str, str]) -> list[str]:
    path = Path(name)
    is_here = os.access(path, os.F_OK)
    if is_here and path.is_dir() and (path / "__main__.py").exists():
        return [sys.executable, name]
    if not (is_here and not path.is_dir()) and _on_path(name, variables):
        return [name]
    if not is_here:
        raise SetupError(f"cannot run {name}: no such file or command")
    if path.is_dir():
        raise SetupError(f"cannot run {name}: it is a folder with no __main__.py")
    if not os.access(path, os.R_OK):
        raise SetupError(f"cannot run {name}: it cannot be read")
    if path.suffix == ".py" or not path.is_file():
        return [sys.executable, name]
    with path.open("rb") as file:
        first_line = file.readline(256)
    is_script = first_line.startswith(b"#!")
    if (is_script or first_line.startswith(b"\x7fELF")) and os.access(path, os.X_OK):
        return [name if "/" in name else f"./{name}"]
    if is_script and b"python" not in first_line:
        return [*os.fsdecode(first_line[2:]).split(), name]
    return ["bash" if path.suffix == ".sh" else sys.executable, name]


def _module_exists(name: str) -> bool:
    """Looks without importing: a package's __init__ must not run outside the job."""
    if name[:1] in ("", "."):
        return False
    package, *parts = name.split(".")
    find = importlib.machinery.PathFinder.find_spec
    spec = find(package, [str(Path.cwd()), *sys.path]) or importlib.util.find_spec(package)
    for part in parts:
        folders = spec and spec.submodule_search_locations
        spec = find(part, list(folders)) if folders else None
    return spec is not None
