"""Follows each recipe of docs/cpp.md, line for line, in a project outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/cpp.md").read_text()
# main.cc holds 32768 x 32768 elements of two bytes each, on its ninth line.
ITS_REPORT = re.compile(r"FITS on 910b3.* 2\.00 GiB +\d+% +parameters.*main\.cc:9\n", re.S)

HEADERS = re.findall(r"^\| \[`(.+\.h)`\]", PAGE, re.M)
A_GOOGLETEST = (
    "".join(f'#include "{header}"\n' for header in HEADERS)
    + """
class AppTest : public dryrun::DryRunTest {};

TEST_F(AppTest, StaysSmall) {
  const auto weight = dryrun::Tensor::Parameter({1024, 1024}, dryrun::DType::kBFloat16);
  EXPECT_THAT(report(), dryrun::FitsBudget("1GiB"));
  EXPECT_THAT(report(), testing::Not(dryrun::FitsBudget("1MiB")));
}
"""
)


def section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", PAGE, re.M | re.S)[1]


class Project:
    def __init__(self, home):
        (home / "npu-dryrun").symlink_to(ROOT)
        self.folder = home / "app"
        self.folder.mkdir()
        (self.folder / "app_test.cc").write_text(A_GOOGLETEST)
        self.environment = os.environ | {
            "HOME": str(home),
            # Unoptimised, which is several times quicker to build.
            "CMAKE_BUILD_TYPE": "None",
            "PATH": f"{home}:{os.environ['PATH']}",
        }
        self.follow("Add it to your project")

    def follow(self, heading):
        """Runs the section's commands. Any other block is a file, named just before it."""
        output = ""
        blocks = re.findall(r"([^\n]*)\n\n```(\w+)\n(.*?)^```", section(heading), re.M | re.S)
        for introduction, language, text in blocks:
            if language == "sh":
                output = self.run(text)
            else:
                (self.folder / re.search(r"`([^`]+)`:$", introduction)[1]).write_text(text)
        return output

    def append(self, name, text):
        with (self.folder / name).open("a") as file:
            file.write(text)

    def run(self, commands):
        result = subprocess.run(
            ["bash", "-ec", commands],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def cmake_looked_for_python(self):
        caches = list(self.folder.glob("build*/CMakeCache.txt"))
        assert caches
        return any(re.search(r"^_?(Python|pybind11)", c.read_text(), re.M) for c in caches)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_find_package(project):
    assert ITS_REPORT.search(project.follow("CMake, with an installed library"))
    assert not project.cmake_looked_for_python()

    # What was installed is enough, for every documented header.
    shutil.rmtree(project.folder / "build-dryrun")
    (project.folder.parent / "npu-dryrun").unlink()
    project.append(
        "CMakeLists.txt",
        """
        find_package(GTest CONFIG REQUIRED)
        add_executable(app_test app_test.cc)
        target_link_libraries(app_test PRIVATE dryrun::dryrun GTest::gmock GTest::gtest_main)
        """,
    )
    assert "PASSED  ] 1 test" in project.run("cmake -B build; cmake --build build; build/app_test")


def test_fetch_content(project):
    assert ITS_REPORT.search(project.follow("CMake, with FetchContent"))
    assert not project.cmake_looked_for_python()


@pytest.fixture
def bazel(project, tmp_path):
    """Puts `bazel` on the project's path, with the settings that keep it from downloading."""
    found = shutil.which(os.environ.get("BAZEL", ROOT / ".tools/bin/bazel"))
    assert found, "`make tools` installs Bazel"
    command = [str(Path(found).absolute()), f"--bazelrc={ROOT / '.bazelrc.local'}"]
    (tmp_path / "bazel").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    (tmp_path / "bazel").chmod(0o755)
    shutil.copy(ROOT / ".bazelversion", project.folder)
    yield
    project.run("bazel clean --expunge")


def test_bazel(project, bazel):
    assert ITS_REPORT.search(project.follow("Bazel"))

    project.append(
        "BUILD.bazel",
        'cc_test(name = "app_test", srcs = ["app_test.cc"],'
        ' deps = ["@npu_dryrun//testing", "@dryrun_system//:gtest"])\n',
    )
    assert "PASSED  ] 1 test" in project.run(
        "bazel run --cxxopt=-std=c++20 --strip=never //:app_test"
    )
