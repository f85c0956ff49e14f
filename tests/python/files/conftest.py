import json
import os
import subprocess
import sys
import textwrap

import pytest

# Asks the system, and not dryrun, so that a view that fails to start fails the tests.
OVERLAY = (
    "mkdir l u w m && mount -t overlay overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr m"
    " && rm -r l u && chmod -R u+rwx w"
)


@pytest.fixture(scope="session")
def kernel_view(tmp_path_factory):
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", OVERLAY]
    if subprocess.run(command, cwd=tmp_path_factory.mktemp("probe"), check=False).returncode:
        pytest.skip("this system allows no overlay in a user namespace")


@pytest.fixture(scope="session", params=["kernel", "python"])
def protection(request):
    if request.param == "kernel":
        request.getfixturevalue("kernel_view")
    return request.param


@pytest.fixture
def job(tmp_path, protection):
    """Runs a command under each protection, in `job.folder`, which holds nothing else."""
    return Job(tmp_path, protection)


class Job:
    def __init__(self, root, protection):
        self.root, self.folder, self.protection = root, root / "work", protection
        self.folder.mkdir()

    def write(self, files):
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(content)

    def files(self):
        """With None for a link or an empty folder."""
        return {
            str(path.relative_to(self.folder)): (
                None if path.is_symlink() or path.is_dir() else path.read_text(errors="replace")
            )
            for path in self.folder.rglob("*")
            if path.is_symlink() or not path.is_dir() or not any(path.iterdir())
        }

    def python(self, source, *options):
        (self.root / "script.py").write_text(textwrap.dedent(source))
        return self.run(*options, self.root / "script.py")

    def run(self, *arguments):
        """Sets `report`, and returns what the job printed."""
        report = self.root / "report.json"
        done = subprocess.run(
            [sys.executable, "-m", "dryrun", "run", "--json", report, *arguments],
            cwd=self.folder,
            env={**os.environ, "DRYRUN_FILE_PROTECTION": self.protection.replace("kernel", "")},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert report.exists() and "Traceback" not in done.stderr, done.stderr
        self.report = json.loads(report.read_text())
        assert self.report["files"]["protection"] == self.protection, self.report["files"]
        return done.stdout

    def listed(self, field):
        return [os.path.relpath(path, self.folder) for path in self.report["files"][field]]
