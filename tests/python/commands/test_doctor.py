"""`dryrun doctor`, which is also the check that every declared patch has its target."""

import re

import torch


def test_every_patch_resolves_but_one_whose_target_is_gone(shell):
    shell.write(
        """
        from dryrun.patching import SAFETY, Wrap
        PATCHES = [Wrap(SAFETY, "json:load_it", print), Wrap(SAFETY, "not_installed:save", print)]
        """,
        "toy.py",
    )
    (info := shell.folder / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[dryrun.integrations]\ntoy = toy\n")
    result = shell.dryrun("doctor")
    [line] = result.stdout.partition("Patches with torch\n")[2].partition("\n\n")[0].splitlines()
    assert line.startswith("  json:load_it (safety): AttributeError") and result.status == 1
    assert re.search(rf"torch +{torch.__version__.partition('+')[0]}\S* +tested", result.stdout)
    assert "Compiler: " in result.stdout and "Cache: /" in result.stdout
