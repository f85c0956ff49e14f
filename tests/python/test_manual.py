"""The manual's Python examples run, its profile loads, and its links lead somewhere."""

import re
import runpy

import pytest
import torch
from support import ROOT

import dryrun

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(name, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / name).read_text(), re.M | re.S)
    assert found
    return found


@pytest.mark.parametrize(
    "name", ["README.md", "docs/ascend.md", "docs/compute.md", "docs/hubs.md", "docs/values.md"]
)
def test_python_examples(name):
    for source in blocks(name, "python"):
        exec(compile(source, name, "exec"), {})


def test_the_example_profile(tmp_path):
    (path := tmp_path / "mine.textproto").write_text(blocks("docs/cards.md", "textproto")[0])
    with dryrun.simulate(path) as run:
        assert (run.profile.name, run.profile.product_name) == ("mine", "Ascend910B4")


def test_the_example_overlay(tmp_path):
    (path := tmp_path / "mine.textproto").write_text(blocks("docs/operators.md", "textproto")[0])
    with dryrun.simulate(overlays=[path]):
        scores = torch.empty(1000, 128, dtype=torch.float16, device="npu")
        scores.softmax(-1)
        peak = torch.npu.max_memory_allocated()
    # Two tensors, then the slot of the float32 copy and 1 MiB. Each request gains 512 bytes.
    assert peak == 2 * 256_000 + (512_000 + 512 + 2**20) + 3 * 512


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_both_readmes_have_the_same_commands():
    def commands(name):
        text = (ROOT / name).read_text()
        code = "".join(re.findall(r"^```\w*\n(.*?)^```", text, re.M | re.S))
        return re.sub(r" +#.*", "", code), re.findall(r"^\|.*`(.+)` \|$", text, re.M)

    assert commands("README.zh-CN.md") == commands("README.md")
    assert all(commands("README.md"))


@pytest.mark.parametrize("name", ["README.md", "README.zh-CN.md"])
def test_the_headline_figures_are_the_benchmarks(name):
    read_rows = runpy.run_path(ROOT / "benchmarks/pages.py")["read_rows"]
    ratios = {row[0]: row[2] for row in read_rows("performance", "step")}
    ((_, rows, rate, _),) = read_rows("accuracy", "liger")
    ((_, cases, median, _),) = read_rows("accuracy", "mindspeed")
    speed = ratios["FakeTensorMode"].partition(".")[0]
    figures = {speed, rows.split()[-1], f"{float(rate[:-1]):.0f}%", cases.split()[-1], median}
    assert figures <= set(re.findall(r"\d+(?:\.\d+)?%?", (ROOT / name).read_text()))


def test_the_reference_is_current_and_has_every_variable():
    page = (ROOT / "docs/reference.md").read_text()
    assert page == runpy.run_path(ROOT / "scripts/reference.py")["page"]()
    sources = "".join(path.read_text() for path in ROOT.glob("python/**/*.py"))
    assert set(re.findall(r'"(DRYRUN_\w+)"', sources)) <= set(re.findall(r"`(\w+)`", page))
