"""The cache of the compiled device. A copy of the real build stands for the compiler's output."""

import shutil

import pytest

from dryrun.errors import SetupError
from dryrun.pytorch import build

DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:600_000],
    "flipped": lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_build_is_made_again_once(damage, tmp_path, monkeypatch):
    whole, compiled = build.build(), []
    (tmp_path / whole.name).write_bytes(DAMAGES[damage](whole.read_bytes()))
    monkeypatch.setenv("DRYRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build, "_compile", lambda _, to: compiled.append(shutil.copy(whole, to)))
    assert build.build().read_bytes() == whole.read_bytes()
    build.build()
    assert compiled == [tmp_path / whole.name]


def test_every_source_is_compiled_once():
    patterns = [pattern for unit in build._UNITS for pattern in unit]
    compiled = [path for pattern in patterns for path in build._BINDINGS.glob(pattern)]
    assert sorted(compiled) == sorted(build._BINDINGS.rglob("*.cc"))


def test_an_old_compiler_is_named_and_the_caches_other_folders_stay(tmp_path, monkeypatch):
    (tmp_path / "build").mkdir()
    monkeypatch.setenv("DRYRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "g++ -w -D__GNUC__=10")
    with pytest.raises(SetupError, match=r"install g\+\+ 11 or later"):
        build.build()
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(SetupError, match="does not compile"):
        build.build()
    assert (tmp_path / "build").is_dir()
