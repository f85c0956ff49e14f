"""A build from source names every missing system package at once, for apt and for dnf."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def complaint(folder, *options, **environment):
    result = subprocess.run(
        ["cmake", "-S", ROOT, "-B", folder, *options],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    return result.stderr


def test_one_missing_library(tmp_path):
    text = complaint(tmp_path, "-DCMAKE_DISABLE_FIND_PACKAGE_absl=ON")
    assert "apt-get install libabsl-dev\n" in text
    assert "dnf install abseil-cpp-devel\n" in text


def test_no_compiler(tmp_path):
    text = complaint(tmp_path, CXX=str(tmp_path / "absent"))
    assert "apt-get install g++ " in text
    assert "dnf install gcc-c++ " in text


def test_no_python_headers(tmp_path):
    text = complaint(
        tmp_path,
        "-DSKBUILD=2",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPython_INCLUDE_DIR={tmp_path / 'absent'}",
    )
    assert f"apt-get install python3.{sys.version_info.minor}-dev\n" in text
    assert "dnf install python3-devel\n" in text


def test_an_old_abseil(tmp_path):
    (tmp_path / "abslConfig.cmake").touch()
    (tmp_path / "abslConfigVersion.cmake").write_text("set(PACKAGE_VERSION 20210324)")
    text = " ".join(complaint(tmp_path / "build", f"-Dabsl_DIR={tmp_path}").split())
    assert "found '20210324'" in text
    assert "`make wheel`" in text
