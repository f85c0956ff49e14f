import pytest
from local_servers import Hub

from dryrun import cache


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "served") as server:
        yield server


@pytest.fixture
def variables(hub, tmp_path):
    """The environment of a program that uses `hub`, with caches of its own."""
    (tmp_path / "home").mkdir()
    return {**hub.variables(tmp_path / "home"), "DRYRUN_CACHE_DIR": str(cache.folder())}
