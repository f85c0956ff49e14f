import json

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from dryrun import _core, messages
from dryrun.commands.diff import diff
from dryrun.errors import SetupError

GIB = 2**30


def report(reserved=40, allocated=None, module="Llama.mlp", **fields):
    allocated = (allocated or reserved) * GIB
    result = messages.Report(**{"format_version": 1, "fits": True, "device": "910b3"} | fields)
    result.compilations.SetInParent()
    rank = result.ranks.add(
        fits=result.fits, peak_allocated_bytes=allocated, peak_reserved_bytes=reserved * GIB
    )
    rank.peak.activation_bytes = allocated
    rank.peak.modules.add(name=module, bytes=allocated // 2)
    return _core.render_json(result.SerializeToString())


@pytest.fixture
def compare(tmp_path):
    def run(old, new, *options):
        paths = [tmp_path / "old.json", tmp_path / "new.json"]
        for path, content in zip(paths, (old, new), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = CliRunner().invoke(
            diff, [*map(str, paths), *options], standalone_mode=False, catch_exceptions=False
        )
        return result.return_value, result.output

    return run


def test_growth_is_shown_and_fails_past_five_percent(compare):
    status, text = compare(report(40), report(43))
    assert status == 3
    assert "| **Peak reserved** | 40.00 GiB | 43.00 GiB | +3.00 GiB (+7.5%) |" in text
    assert "| `Llama.mlp` | 20.00 GiB | 21.50 GiB | +1.50 GiB (+7.5%) |" in text
    assert "the threshold is 2.00 GiB" in text
    assert compare(report(40), report(42))[0] == 0
    assert compare(report(43), report(40))[0] == 0


def test_a_refusal_fails_and_another_stack_is_named(compare):
    refusal = {"location": "a.py:3", "message": "no float64", "refused": True}
    status, text = compare(report(stack="cann-8.3"), report(stack="cann-9.0", findings=[refusal]))
    assert status == 1
    assert "`a.py:3`: `no float64`" in text and "ended early" not in text
    assert "different software, `cann-8.3` and `cann-9.0`" in text


@pytest.mark.parametrize(
    ("threshold", "status"),
    [("7.5%", 0), ("7 %", 3), ("3GiB", 0), ("3 GB", 3), ("3g", 0), ("3072mib", 0), ("0", 3)],
)
def test_a_threshold_is_a_share_or_a_size(compare, threshold, status):
    assert compare(report(40), report(43), "--threshold", threshold)[0] == status


@pytest.mark.parametrize("threshold", ["5", "-1%", "nan%", "lots", "", "%"])
def test_an_unclear_threshold_is_refused(compare, threshold):
    with pytest.raises(SetupError, match="is not a threshold"):
        compare(report(), report(), "--threshold", threshold)


def test_allocated_memory_counts_when_the_card_is_already_full(compare):
    assert compare(report(60, allocated=50), report(60, allocated=58))[0] == 3


def test_other_ways_to_fail(compare):
    assert compare(report(), report(fits=False))[0] == 3
    assert compare(report(), report(1, outcome="FAILED", error="KeyError"))[0] == 1
    more = report(compilations={"count": 3})
    assert compare(report(), more)[0] == 0
    assert compare(report(), more, "--max-new-compilations", "2")[0] == 3


def test_names_stay_text_in_their_cell(compare):
    name = "a|b` <img src=x> @someone\n[x](y)"
    text = compare(report(40, module=name), report(43, module=name))[1]
    html = MarkdownIt().enable("table").render(text)
    assert "<td><code>a|b` &lt;img src=x&gt; @someone [x](y)</code></td>" in html


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_reads_the_same(compare, encoding):
    saved = report(43).replace("\n", "\r\n").encode(encoding)
    assert compare(report(), saved) == compare(report(), report(43))


def test_a_field_from_a_later_release_is_skipped(compare):
    assert compare(report(), json.dumps(json.loads(report()) | {"novelty": 1}))[0] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (report(format_version=2), "has report format 2, and this dryrun reads up to 1"),
        (report()[:200], "is damaged"),
        ("", "is damaged"),
        ("[" * 100_000, "is damaged"),
        (b"\x80\x04pickle", "is damaged"),
        ('{"traceEvents": []}', "it has no format_version"),
        ('{"format_version": 1}', "fits is missing"),
        (report().replace("peak_reserved", "peak"), "peak_reserved_bytes is missing"),
        (report().replace(f'"{40 * GIB}"', '"many"'), "is damaged"),
        (report(-1), "peak_allocated_bytes is -"),
        (json.dumps(json.loads(report()) | {"ranks": []}), "no memory figures"),
    ],
    ids=range(11),
)
def test_a_newer_or_damaged_file_gets_one_clear_line(compare, content, message):
    with pytest.raises(SetupError, match=message) as raised:
        compare(report(), content)
    assert "\n" not in str(raised.value)


def test_the_command_exits_2_for_a_missing_file(shell):
    result = shell.dryrun("diff", "old.json", "new.json")
    assert result.status == 2
    assert result.stderr == "dryrun: cannot read old.json: No such file or directory\n"
