"""However a program changes files, it sees what plain Python would, and no older file changes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ways

import dryrun

# Imports all that it needs while it still can, and then runs a job as a user without privileges.
AS_NOBODY = """
import ctypes, encodings.cp437, json, os, shutil, sys, tempfile, traceback
from pathlib import Path
import ways
from dryrun import files, messages, runs
exec(ways.IMPORTS)
libc = ctypes.CDLL(None)
source, mounts = sys.argv[1], sys.argv[2:]
assert libc.unshare(0x20000) == 0 and os.system("mount --make-rprivate /") == 0
for folder in mounts:
    assert os.system(f"mount -t tmpfs tmpfs '{folder}' && echo old > '{folder}/a'") == 0
    os.chown(f"{folder}/a", 65534, 65534)
os.setgroups([]); os.setgid(65534); os.setuid(65534)
libc.prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as for a process that was started by this user
with tempfile.TemporaryDirectory() as scratch:
    os.environ["DRYRUN_CACHE_DIR"] = f"{scratch}/cache"
    view, report = files.View(Path(scratch)), messages.Report()
    if os.fork() == 0:
        try:
            view.enter()
            files.protect(runs.Run(runs.Options()))
            exec(source)
        except BaseException:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)
    os.wait()
    view.close(report)
print(report.files.protection, report.files.why_not_kernel)
for folder in mounts:
    print({name: Path(folder, name).read_text() for name in sorted(os.listdir(folder))})
"""


@contextlib.contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """What plain Python sees after each way."""
    ways.prepare(folder := tmp_path_factory.mktemp("plain"), ways.WAYS)
    with inside(folder):
        seen = ways.try_all(ways.WAYS)
    assert [error for error in seen.values() if isinstance(error, str)] == []
    return seen


def check(plain, folder, names, try_all):
    ways.prepare(folder, names)
    before = {name: ways.contents(folder / name) for name in names}
    seen = try_all()
    assert {name: seen[name] for name in names if seen[name] != plain[name]} == {}
    for name in names:
        after = ways.contents(folder / name)
        assert {path: after.get(path) for path in before[name]} == before[name], name
        new = after.keys() - before[name].keys()
        leaves = [path for path in new if not any(each.startswith(f"{path}/") for each in new)]
        assert sorted(leaves) == ways.WAYS[name][1], name


def test_in_a_job(job, plain):
    check(plain, job.folder, ways.WAYS, lambda: json.loads(job.run(ways.__file__, *ways.WAYS)))
    staying = [f"{name}/{path}" for name, (_, paths) in ways.WAYS.items() for path in paths]
    assert job.listed("left") == sorted(staying)


def test_under_simulate(tmp_path, plain):
    def try_all():
        with inside(tmp_path), dryrun.simulate():
            return ways.try_all(ways.IN_PYTHON)

    check(plain, tmp_path, ways.IN_PYTHON, try_all)


@pytest.fixture
def open_folder(kernel_view):
    """pytest's own folders are closed to other users."""
    if os.geteuid():
        pytest.skip("the other tests already run without privileges")
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def as_nobody(folder, source, *mounts, group=65534):
    subprocess.run(["chown", "-hR", f"65534:{group}", folder], check=True)
    done = subprocess.run(
        [sys.executable, "-c", AS_NOBODY, source, *mounts],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return [line.strip() for line in done.stdout.splitlines()]


def test_without_privileges(open_folder, plain):
    def try_all():
        seen, protection = as_nobody(open_folder, "print(json.dumps(ways.try_all(ways.WAYS)))")
        assert protection == "kernel"
        return json.loads(seen)

    check(plain, open_folder, ways.WAYS, try_all)


def test_a_mount_and_the_files_beside_it_are_covered(open_folder):
    (open_folder / "other disk, 2").mkdir()
    (open_folder / "small").write_text("old")
    (open_folder / "large").write_bytes(bytes(2**21))
    source = (
        "sh('echo new | tee small fresh other*/a && cp fresh kept && ! echo new > large')\n"
        "os.rename('fresh', 'other disk, 2/moved')"
    )
    printed = as_nobody(open_folder, source, open_folder / "other disk, 2")
    assert printed == ["new", "kernel", str({"a": "old\n", "moved": "new\n"})]
    assert [(open_folder / name).read_text() for name in ("small", "kept")] == ["old", "new\n"]
    assert (open_folder / "large").stat().st_size == 2**21


def test_a_large_file_is_renamed_without_a_copy(open_folder):
    (open_folder / "old").mkdir()
    with (open_folder / "old/weights").open("wb") as file:
        file.truncate(2**30)
    source = (
        "os.chmod('old/weights', 0o600); os.rename('old', 'moved')\n"
        "print(os.path.getsize('moved/weights'), os.lstat('moved/weights').st_size < 4096)\n"
        "fails(OSError, open, 'moved/weights', 'a')"
    )
    assert as_nobody(open_folder, source) == [f"{2**30} True", "kernel"]
    assert [path.name for path in open_folder.rglob("*")] == ["old", "weights"]


def test_a_folder_of_another_group_gets_the_python_layer(open_folder):
    (open_folder / "a").write_text("old")
    printed = as_nobody(open_folder, "open('a', 'w').write('new')", group=12345)
    assert printed[0].startswith(f"python {open_folder} belongs to another user or group")
    assert (open_folder / "a").read_text() == "old"
