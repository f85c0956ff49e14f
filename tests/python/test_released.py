"""Files that the first release wrote, and a program written against it, keep working."""

import json
from pathlib import Path

import pytest
from google.protobuf import json_format
from support import ROOT

from dryrun import report_file

OWN = Path(__file__).parent / "released"
SHARED = ROOT.parent / "shared/released"


@pytest.fixture(params=[OWN, SHARED], ids=["own", "shared"])
def stored(request):
    if not request.param.is_dir():
        pytest.skip("../shared/released is missing")
    return request.param


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, inner in items for k, v in leaves(inner, (*path, key)).items()}


def test_a_report_opens_whole(shell, stored):
    report = report_file.read(stored / "report.json")
    read = json_format.MessageToDict(
        report, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    assert leaves(json.loads((stored / "report.json").read_text())).items() <= leaves(read).items()
    difference = shell.dryrun("diff", stored / "report.json", stored / "report.json")
    assert difference.status in (0, 3) and "Peak reserved" in difference.stdout, difference.stderr


def test_an_event_trace_replays_to_its_reports_peak(shell, stored):
    assert shell.dryrun("replay", stored / "events.trace", "--json", "r.json").status in (0, 3)
    replayed = json.loads((shell.folder / "r.json").read_text())["ranks"][0]
    recorded = json.loads((stored / "report.json").read_text())["ranks"][0]
    assert replayed["peak_allocated_bytes"] == recorded["peak_allocated_bytes"]


def test_a_profile_still_loads(shell, stored):
    printed = shell.dryrun("devices", stored / "profile.textproto").stdout
    for line in (stored / "profile.textproto").read_text().splitlines():
        assert line.strip() in printed or line.strip().startswith(("base", "term"))


def test_a_program_gives_the_peak_that_it_gave(shell):
    profile = ["--device", OWN / "profile.textproto", "--json", "r.json"]
    assert shell.dryrun("run", *profile, OWN / "program.py").status == 3
    now, then = (json.loads(p.read_text()) for p in (shell.folder / "r.json", OWN / "report.json"))
    assert now["ranks"][0]["peak_allocated_bytes"] == then["ranks"][0]["peak_allocated_bytes"]


def test_the_shared_program_runs(shell):
    if not SHARED.is_dir():
        pytest.skip("../shared/released is missing")
    result = shell.python(SHARED / "program.py")
    assert result.status == 0, result.stderr
