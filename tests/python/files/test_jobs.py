"""What a job leaves on disk, under the kernel's view and under the Python layer."""

import os
import socket
import tempfile
import zipfile

import pytest

# One job makes every kind of save, each in a folder of its own, because PyTorch is slow to load.
SAVES = """
import atexit, concurrent.futures, io, json, os, pathlib, shutil, subprocess, tempfile, time
import h5py, pandas, pyarrow.parquet, torch

state = torch.nn.Linear(4096, 4096, device="npu").state_dict()

with tempfile.NamedTemporaryFile(dir="atomic", delete=False) as file:
    torch.save(state, file)
os.replace(file.name, "atomic/first")
descriptor, name = tempfile.mkstemp(dir="atomic")
with os.fdopen(descriptor, "wb") as file:
    torch.save(state, file)
os.replace(name, "atomic/second")
shutil.copy("atomic/second", "atomic/third")
assert all(os.stat(f"atomic/{name}").st_blocks < 4096 for name in ("first", "second", "third"))

os.makedirs("resume/run/ckpt-7/extra")
torch.save(state, "resume/run/ckpt-7/model.pt")
for name in ("ckpt-7/progress.json", "ckpt-7/extra/seed", "latest.txt", "train.log"):
    pathlib.Path("resume/run", name).write_text("7")

with os.fdopen(os.open("older/a.pt", os.O_WRONLY | os.O_TRUNC), "wb") as file:
    torch.save(state, file)
with open("older/b.pt", "r+b") as file:
    torch.save(state, file)
os.chmod("older/c.pt", 0o600)
os.remove("older/c.pt")
loaded = torch.load("older/a.pt")
with open("older/a.pt", "wb") as file:
    torch.save(loaded, file)
assert torch.load("older/a.pt")["weight"].shape == (4096, 4096)

for step in (2, 3):
    os.makedirs(f"pointer/step_{step}")
    torch.save(state, f"pointer/step_{step}/model.pt")
    os.unlink("pointer/link")
    os.symlink(f"step_{step}", "pointer/link")
os.symlink("step_3/model.pt", "pointer/mine")
subprocess.run(["cp", "pointer/link/model.pt", "pointer/copy"], check=True)

torch.save({"step": 1}, buffer := io.BytesIO())
pathlib.Path("memory/bytes").write_bytes(buffer.getvalue())

json.dump({}, open("results/metrics.json", "w"))
pandas.DataFrame({"loss": [1.0]}).to_csv("results/table.csv")
pandas.DataFrame({"loss": [1.0]}).to_parquet("results/table.parquet")
pyarrow.parquet.write_table(pyarrow.table({"loss": [2.0]}), "results/table.parquet")
assert pandas.read_parquet("results/table.parquet").loss[0] == 2
torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "results/graph.pt2")
os.rename("results/data.h5", "results/data.h5.bak")
with h5py.File("results/data.h5", "w") as file:
    file["loss"] = 1.0

def save_late(name):
    time.sleep(0.3)
    torch.save(state, name)
    print("saved", name, flush=True)

atexit.register(save_late, "late/exit.pt")
concurrent.futures.ThreadPoolExecutor(1).submit(save_late, "late/pool.pt")
"""
OLDER = dict.fromkeys(
    [
        *(f"{folder}/mine.txt" for folder in ("atomic", "resume", "memory", "pointer/step_1")),
        *("older/a.pt", "older/b.pt", "older/c.pt", "late/exit.pt", "late/pool.pt"),
        *("results/metrics.json", "results/table.csv", "results/table.parquet"),
        *("results/graph.pt2", "results/data.h5"),
    ],
    "real",
)


def test_no_save_stays_or_replaces_a_file(job):
    job.write(OLDER)
    (job.folder / "pointer/link").symlink_to("step_1")
    assert job.python(SAVES).splitlines() == ["saved late/pool.pt", "saved late/exit.pt"]
    assert job.files() == OLDER | {"pointer/link": None, "resume/run/train.log": "7"}
    assert os.readlink(job.folder / "pointer/link") == "step_1"  # noqa: PTH115
    assert "resume/run/train.log" in job.listed("left")
    diverted = {(entry["action"], entry["target"]) for entry in job.report["diverted"]}
    assert diverted >= {
        ("write", f"{job.folder}/results/metrics.json"),
        ("write", f"{job.folder}/resume/run/ckpt-7"),
        ("removal", f"{job.folder}/older/c.pt"),
    }


@pytest.mark.parametrize("ending", ["kill -SEGV $$", "kill -KILL $$"])
def test_a_crash_leaves_no_checkpoint(job, ending):
    job.run("sh", "-c", f"mkdir ckpt-8 ckpt-9; echo x > ckpt-9/model.pt; echo 1 > log; {ending}")
    assert job.files() == {"log": "1\n"}


def test_ranks_see_each_others_removals(job):
    job.write({"out/old.txt": "real"})
    source = """
        import os, shutil
        import torch.distributed as dist
        dist.init_process_group("hccl")
        if dist.get_rank() == 0:
            shutil.rmtree("out")
            os.mkdir("out")
        dist.barrier()
        os.write(1, f"{os.listdir('out')}".encode())
    """
    assert job.python(source, "--cards", "2", "--ranks", "all") == "[][]"
    assert job.files() == {"out/old.txt": "real"}


def test_processes_share_files_and_memory(job):
    job.write({"a": "real", "b": "real"})
    source = """
        import multiprocessing, os
        from multiprocessing.shared_memory import SharedMemory

        def child(name, queue):
            memory = SharedMemory(name)
            memory.buf[0] = 7
            queue.put(os.listdir())
            os.remove("b")

        if __name__ == "__main__":
            os.remove("a")
            spawn, memory = multiprocessing.get_context("spawn"), SharedMemory(create=True, size=1)
            queue = spawn.Queue()
            process = spawn.Process(target=child, args=(memory.name, queue))
            process.start()
            process.join()
            print(queue.get(), os.listdir(), memory.buf[0])
            memory.unlink()
    """
    assert job.python(source) == "['b'] [] 7\n"
    assert job.files() == {"a": "real", "b": "real"}
    assert job.listed("left") == []


def test_a_socket_from_outside_the_job_still_answers(job):
    with socket.socket(socket.AF_UNIX) as server, tempfile.TemporaryDirectory() as folder:
        server.bind(path := f"{folder}/socket")
        server.listen()
        job.python(f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({path!r})")
        server.setblocking(False)
        server.accept()[0].close()


def test_allowed_files_really_change(job):
    job.write(dict.fromkeys(["notes", "other", "out/a", "out/b", "out/old.pt"], "real"))
    script = (
        "printf new > t; mv t notes; printf new | tee -a other out/a out/made.pt; rm out/b;"
        "mv out/old.pt out/best.pt"
    )
    job.run("--allow-writes", "notes", "--allow-writes", "out", "sh", "-c", script)
    expected = {"notes": "new", "other": "real", "out/a": "realnew", "out/best.pt": "real"}
    assert job.files() == expected
    assert job.listed("changed") == ["notes", "out/a", "out/b", "out/old.pt"]


def test_a_private_file_never_stays_and_its_neighbours_do(job):
    source = """
        import os, pathlib
        from dryrun import files
        snapshot = pathlib.Path("hub/models--a--b/snapshots/1")
        files.private_file(snapshot / "model.safetensors").write_text("hollow")
        files.private_file("elsewhere/deep/weights.bin").write_text("hollow")
        (snapshot / "config.json").write_text("{}")
        (snapshot / "real.safetensors").write_text("downloaded")
        print(sorted(os.listdir(snapshot)), (snapshot / "model.safetensors").read_text())
    """
    names = ["config.json", "model.safetensors", "real.safetensors"]
    assert job.python(source) == f"{names} hollow\n"
    assert job.files() == {
        "hub/models--a--b/snapshots/1/config.json": "{}",
        "hub/models--a--b/snapshots/1/real.safetensors": "downloaded",
    }


def test_what_belongs_to_a_checkpoint(job):
    with zipfile.ZipFile(job.root / "archive", "w") as archive:
        archive.writestr("archive/data.pkl", "")
    dropped = {
        "model.pt": "",
        "model.pt.sha256": "",
        "model.json": "",
        "train_state.json": "",
        "where.txt": "runs/global_step5",
        "runs/global_step5/rank0/optimizer.ckpt": "",
        "runs/global_step5/log.txt": "",
        "runs/latest": "5",
        "export/model.safetensors": "",
        "export/config.json": "",
    }
    kept = {
        "train.log": "saved model.pt",
        "notes.txt": "",
        "runs/settings.yaml": "",
        "export/eval_results.json": "",
        "data/deep/er/state.json": "",
    }
    source = f"""
        import pathlib, shutil
        shutil.copyfile("../archive", "no_suffix")
        for name, text in {dropped | kept}.items():
            pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(name).write_text(text)
    """
    job.python(source)
    assert job.files() == kept
    assert job.listed("left") == sorted(kept)


def test_allowing_a_missing_path_is_an_error(shell):
    result = shell.dryrun("run", "--allow-writes", "typo", "true")
    assert result.status == 2 and "typo" in result.stderr


def test_saves_leave_caches_and_archives_but_downloads_and_logs_stay(job):
    caches = ["models--a--b/snapshots/x", ".cache/modelscope", "hub/checkpoints"]
    runs = ["runs/lr3e-4_epochs10", "runs/max_steps1000"]
    source = f"""
        import os, pathlib, shutil
        from dryrun import files

        def save(path):
            pathlib.Path(files.writable(path)).write_bytes(b"PK\\3\\4 archive/data.pkl")

        for folder in {caches + runs}:
            os.makedirs(folder)
            pathlib.Path(folder, "train.log" if "runs" in folder else "real.pth").touch()
            for name in ("converted.pth", "pytorch_model.bin", "w.tmp"):
                save(f"{{folder}}/{{name}}")
            os.rename(f"{{folder}}/w.tmp", f"{{folder}}/w.pt")
            save("draft")
            shutil.copy("draft", f"{{folder}}/copied.pt")
            os.rename("draft", f"{{folder}}/moved.pt")
        for number in range(5):
            pathlib.Path(f".cache/tool/{{number}}").write_text("made up")
        for kind in ("zip", "gztar"):
            shutil.make_archive("packed", kind, "runs")
            shutil.make_archive("plain", kind, ".cache/tool")
    """
    job.write(older := {f".cache/tool/{number}": "real" for number in range(5)})
    job.python(source)
    kept = [*(f"{at}/real.pth" for at in caches), *(f"{at}/train.log" for at in runs)]
    assert job.files().keys() == {*kept, *older, "plain.zip", "plain.tar.gz"}
    diverted = [entry["target"] for entry in job.report["diverted"]]
    assert [at for at in diverted if "/.cache/tool" in at] == [f"{job.folder}/.cache/tool"]
