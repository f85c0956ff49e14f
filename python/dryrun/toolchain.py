"""Finds the compiler for the virtual device."""

import os
import re
import shlex
import shutil
import subprocess

from dryrun.errors import SetupError

_OLDEST_GCC = 11
_REMEDY = f"install g++ {_OLDEST_GCC} or later, and name it in CXX unless it is `c++`"


def compiler() -> tuple[str, str]:
    """Its command, and its release. Raises SetupError if it will not do."""
    command = os.environ.get("CXX", "").strip() or "c++"
    words = shlex.split(command)
    if shutil.which(words[0]) is None:
        raise SetupError(f"a C++20 compiler is needed, and {command} was not found; {_REMEDY}")
    macros = subprocess.run(
        [*words, "-dM", "-E", "-xc++", os.devnull], capture_output=True, text=True, check=False
    ).stdout
    named = dict(re.findall(r'#define (\w+) "?([^"\n]*)', macros))
    release = named.get("__VERSION__", "of an unknown release")
    if "__clang__" not in named and int(named.get("__GNUC__", _OLDEST_GCC)) < _OLDEST_GCC:
        raise SetupError(f"a C++20 compiler is needed, and {command} is g++ {release}; {_REMEDY}")
    return command, release
