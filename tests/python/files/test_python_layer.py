"""Under simulate() and pytest, what cannot be diverted is refused."""

import io
import os
import posix
import sqlite3
import subprocess
from pathlib import Path

import pytest

import dryrun
from dryrun import files, messages

# These are taken before the dry run, as by `from os import remove`.
UNPATCHED = {
    "open": lambda open=open: open("a", "w"),
    "FileIO": lambda: io.FileIO("a", "r+"),
    "os.open": lambda: posix.open("a", os.O_WRONLY),
    "remove": lambda: posix.remove("a"),
    "remove in a folder": lambda: posix.unlink("a", dir_fd=posix.open(".", os.O_RDONLY)),
    "rename": lambda: posix.rename("a", "b"),
    "rename onto": lambda: (Path("b").touch(), posix.rename("b", "a")),
    "link": lambda: posix.link("a", "b"),
    "truncate": lambda: posix.truncate("a", 0),
    "chmod": lambda: posix.chmod("a", 0o400),
    "fchmod": lambda: os.fchmod(posix.open("a", os.O_RDONLY), 0o400),
    "utime": lambda: posix.utime("a"),
    "sqlite": lambda: sqlite3.connect("file:a?mode=rw", uri=True),
}


@pytest.fixture(autouse=True)
def older(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("real")
    return tmp_path / "a"


@pytest.mark.parametrize("way", UNPATCHED)
def test_a_change_that_cannot_be_diverted_is_refused(older, way):
    before = older.stat()
    with dryrun.simulate(), pytest.raises(PermissionError, match=f"--allow-writes {older}"):
        UNPATCHED[way]()
    assert older.stat().st_ctime_ns == before.st_ctime_ns and older.read_text() == "real"


def test_an_allowed_file_really_changes(older):
    with dryrun.simulate(allow_writes=["a"]) as run:
        posix.truncate("a", 2)
    assert older.read_text() == "re"
    assert (run.report.files.protection, run.report.files.changed) == ("python", [str(older)])


def test_the_runs_files_are_told_from_the_users():
    Path("theirs").mkdir()
    with dryrun.simulate():
        io.FileIO("ours", "w").close()
        posix.remove("ours")
        with files.bypassed():
            # As a real job would, while the dry run lasts.
            Path("theirs/first.pt").write_text("real")
            Path("theirs/second.pt").write_text("real")
        Path("theirs/first.pt").unlink()
    assert sorted(map(str, Path().rglob("*"))) == [
        "a",
        "theirs",
        "theirs/first.pt",
        "theirs/second.pt",
    ]


def test_a_checkpoint_that_another_program_moved_is_not_removed(older):
    os.utime(older, (0, 0))
    with dryrun.simulate():
        Path("ckpt-1").mkdir()
        subprocess.run(["mv", "a", "ckpt-1/model.pt"], check=True)
    assert Path("ckpt-1/model.pt").read_text() == "real"


def test_hdf5_and_parquet_are_diverted(older):
    import h5py
    import pyarrow.parquet

    with dryrun.simulate():
        with h5py.File("a", "w") as file:
            file["x"] = 1
        with h5py.File("a") as file:
            assert file["x"][()] == 1
        pyarrow.parquet.write_table(pyarrow.table({"x": [2]}), "a")
        assert pyarrow.parquet.read_table("a").to_pydict() == {"x": [2]}
    assert older.read_text() == "real"


def test_a_child_process_removes_its_scratch_folder(shell):
    source = """
        import subprocess, sys, dryrun
        with dryrun.simulate():
            child = "import dryrun.runs; print(dryrun.runs.current().scratch)"
            subprocess.run([sys.executable, "-c", child], check=True)
    """
    scratch = shell.python(shell.write(source)).stdout.strip()
    assert scratch and not Path(scratch).exists()


def test_a_killed_process_leaves_no_checkpoint(shell):
    source = """
        import os, pathlib, signal, dryrun
        with dryrun.simulate() as run:
            print(run.scratch, flush=True)
            os.mkdir("ckpt-1")
            for name in ("ckpt-1/model.pt", "latest", "train.log", "a"):
                pathlib.Path(name).write_text("made up")
            os.kill(os.getpid(), signal.SIGKILL)
    """
    scratch = shell.python(shell.write(source)).stdout.strip()
    assert sorted(map(str, Path().iterdir())) == ["a", "script.py", "train.log"]
    assert Path("a").read_text() == "real" and not Path(scratch).exists()


def test_a_view_can_keep_nothing(tmp_path_factory, shell):
    view, report = files.View(tmp_path_factory.mktemp("scratch")), messages.Report()
    source = "import dryrun; dryrun.set_simulation(); open('log', 'w'); open('a', 'w')"
    assert shell.python("-c", source, DRYRUN_FILES=view.state.folder).status == 0
    assert Path("log").exists()
    view.close(report, keep=False)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a", "real")]


def test_pytest_keeps_its_own_files(shell):
    source = """
        import os, subprocess
        def test_it(tmp_path):
            open("a", "w").write("made up")
            assert subprocess.check_output(["ls", tmp_path]) == b""
            (tmp_path / "x").touch()
            assert not os.environ["FAIL"]
    """
    command = ["-m", "pytest", "--dryrun", "--junitxml=junit.xml", "--basetemp=temporary"]
    for fails in ("yes", ""):
        result = shell.python(*command, shell.write(source, "test_it.py"), FAIL=fails)
        assert result.status == len(fails[:1]), result.stdout
        assert ("<failure" in Path("junit.xml").read_text()) == bool(fails)
        assert ("test_it" in Path(".pytest_cache/v/cache/lastfailed").read_text()) == bool(fails)
    assert Path("a").read_text() == "real"
