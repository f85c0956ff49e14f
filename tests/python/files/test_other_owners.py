"""What belongs to another process, or to an older database or repository, outlasts a job."""

import contextlib
import socket
import sqlite3
import subprocess
import threading
import uuid


@contextlib.contextmanager
def meanwhile(job, files):
    """Gives a statement that has this process, which is outside the job, write `files`."""

    def serve():
        with contextlib.suppress(OSError), server.accept()[0]:
            job.write(files)

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name := f"\0{uuid.uuid4()}")
        server.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({name!r}); s.recv(1)"


def test_another_process_keeps_what_it_wrote_in_a_folder_of_the_job(job):
    theirs = dict.fromkeys(["out/checkpoint-5/model.safetensors", "out/notes", "tmp/a"], "real")
    with meanwhile(job, theirs) as wait:
        job.python(f"""
            import os, pathlib, shutil
            os.makedirs("out/draft/deep")
            os.mkdir("tmp")
            {wait}
            pathlib.Path("out/draft/deep/model.pt").touch()
            os.rename("out/draft", "out/final")
            pathlib.Path("out/notes").write_text("made up")
            shutil.rmtree("tmp")
            assert not os.path.exists("tmp")
        """)
    assert job.files() == theirs


def test_allowed_changes_spare_what_another_process_wrote_meanwhile(job):
    job.write({"logs/run/old.txt": "old", "logs/gone/old.txt": "old", "logs/r.csv": "1"})
    theirs = {"logs/run/real.txt": "real", "logs/gone/real.txt": "real", "logs/r.csv": "1,2"}
    with meanwhile(job, theirs) as wait:
        source = f"""
            import os, shutil
            shutil.rmtree("logs/gone")
            shutil.rmtree("logs/run")
            os.mkdir("logs/run")
            open("logs/r.csv", "a").close()
            {wait}
        """
        job.python(source, "--allow-writes", "logs")
    assert job.files() == theirs
    assert {"logs/run/old.txt", "logs/gone/old.txt"} <= set(job.listed("changed"))


def test_an_allowed_file_that_is_moved_onto_a_protected_one_stays(job):
    job.write(before := {"logs/r.csv": "newer", "arch/r.csv": "old"})
    job.run("--allow-writes", "logs", "mv", "logs/r.csv", "arch/r.csv")
    assert job.files() == before
    assert job.listed("changed") == []


def test_an_older_database_and_repository_get_no_new_parts(job):
    with contextlib.closing(sqlite3.connect(job.folder / "s.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t(x)")
    commit = "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m"
    setup = f"git init -q . && {commit} first && git pack-refs --all"
    subprocess.run(setup, shell=True, cwd=job.folder, check=True)
    before = job.files()
    source = f"""
        import os, sqlite3
        os.system("{commit} second && git rev-list --count HEAD && git init -q new")
        open("travel-journal", "w").close()
        for name in ("s.db", "new/s.db"):
            globals()[name] = database = sqlite3.connect(name)
            database.executescript("pragma journal_mode=wal; create table u(x)")
        os._exit(0)
    """
    assert job.python(source) == "2\n"
    after = job.files()
    assert {"new/.git/HEAD", "new/s.db-wal"} <= after.keys()
    outside = {name: text for name, text in after.items() if not name.startswith("new/")}
    assert outside == before | {"travel-journal": ""}
