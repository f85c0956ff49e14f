"""A dry run leaves the user's files as they were, and still finds what it saved."""

import copy
import os
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import dryrun

GIB = 2**30


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_to_open_file(state, path):
    with open(path, "wb") as file:  # noqa: PTH123
        torch.save(state, file)


def save_and_rename(state, path):
    torch.save(state, "partial")
    os.replace("partial", path)  # noqa: PTH105


def save_safetensors(state, path):
    from safetensors.torch import save_file

    save_file(state, path)


def load(path):
    import safetensors.torch

    return (
        safetensors.torch.load_file(path, "npu")
        if path.endswith("safetensors")
        else torch.load(path)
    )


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("save", "path"),
    [
        (torch.save, "a.pt"),
        (save_to_open_file, "a.pt"),
        (save_and_rename, "a.pt"),
        (save_safetensors, "a.safetensors"),
    ],
)
def test_saves_are_diverted_and_load_back(folder, save, path, exists):
    if exists:
        save({"real": torch.ones(3)}, path)
    before = contents(folder)
    with dryrun.simulate() as run:
        save(
            {"small": torch.arange(3, device="npu"), "large": torch.empty(2**22, device="npu")},
            path,
        )
        loaded = load(path)
        assert loaded["small"].tolist() == [0, 1, 2]
        assert loaded["large"].shape == (2**22,) and loaded["large"].is_npu
    assert contents(folder) == before
    assert run.report.diverted


def test_replacing_a_real_file_leaves_no_temporary_behind(folder):
    (folder / "state.json").write_text("real")
    with dryrun.simulate():
        (folder / "state.tmp").write_text("made up")
        (folder / "state.tmp").replace("state.json")
        assert contents(folder) == {folder / "state.json": b"made up"}
    assert contents(folder) == {folder / "state.json": b"real"}


def small_llama():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    )


def test_save_pretrained_leaves_a_real_model_alone(folder):
    model = small_llama()
    model.save_pretrained("model", max_shard_size="50KB")
    before = contents(folder)
    with dryrun.simulate():
        model.config.marker = "changed"
        model.npu().save_pretrained("model")
        assert type(model).from_pretrained("model", device_map="npu").config.marker == "changed"
    assert contents(folder) == before


def test_trainer_rotation_keeps_real_checkpoints(folder):
    import transformers
    from accelerate.state import AcceleratorState

    def train(steps, **options):
        arguments = transformers.TrainingArguments(
            "out", max_steps=steps, save_steps=1, save_total_limit=2, **options
        )
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        trainer = transformers.Trainer(small_llama(), arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=steps > 2)
        AcceleratorState._reset_state(reset_partial_state=True)

    train(2, use_cpu=True)
    before = contents(folder)
    with dryrun.simulate() as run:
        train(5)
        assert sorted(path.name for path in folder.glob("out/checkpoint*")) == [
            "checkpoint-4",
            "checkpoint-5",
        ]
    assert run.report.steps == 3
    assert contents(folder) == before
    assert sorted(path.name for path in folder.glob("out/*")) == ["checkpoint-1", "checkpoint-2"]


def test_a_dataset_cache_keeps_no_made_up_values(folder):
    import datasets

    datasets.Dataset.from_dict({"x": [1.0, 2.0]}).save_to_disk("data")
    before = contents(folder)
    with dryrun.simulate() as run:
        mapped = datasets.load_from_disk("data").map(
            lambda row: {"y": torch.rand(1, device="npu").item()}
        )
        assert len(mapped["y"]) == 2
    assert contents(folder) == before
    assert [entry.action for entry in run.report.diverted] == ["dataset cache"]


def test_a_generated_dataset_leaves_no_cache(folder):
    import datasets

    def rows():
        yield {"x": 1}

    with dryrun.simulate():
        assert datasets.Dataset.from_generator(rows, cache_dir="cache")[0] == {"x": 1}
    assert not (folder / "cache").exists()


def resident_bytes():
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * resource.getpagesize()


def test_a_large_model_fills_neither_memory_nor_disk(card):
    before = resident_bytes()
    model = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(64)))
    twin = copy.deepcopy(model).half()
    assert next(iter(torch.utils.data.DataLoader([1], num_workers=1))) == 1
    torch.save(twin.npu().state_dict(), "large.pt")
    twin.load_state_dict(torch.load("large.pt", map_location="npu"))
    torch.save(twin.cpu().state_dict(), "large.pt")
    assert resident_bytes() - before < GIB
    assert sum(path.stat().st_blocks for path in Path().rglob("*")) * 512 < GIB
    assert card.report.ranks[0].peak.parameter_bytes > 32 * GIB


def test_weights_that_a_layer_fills_itself_repeat_a_sample_and_data_does_not(card):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scaled = torch.nn.Parameter(torch.randn(2**26) * 0.02)
            self.cut = torch.nn.Parameter(torch.nn.init.trunc_normal_(torch.empty(2**26), std=0.1))

    _, layer = nn.Linear(4096, 8191), Layer()
    for weight, deviation in (layer.scaled, 0.02), (layer.cut, 0.1):
        assert weight[:100_000].std().item() == pytest.approx(deviation, rel=0.02)
        assert torch.equal(weight[:1000], weight[2**25 :][:1000])
    assert not torch.equal(Layer().cut[:1000], layer.cut[:1000])
    data = torch.rand(2**25 + 2**21)
    assert not torch.equal(data[:1000], data[2**25 :][:1000])


def test_a_layer_left_on_the_host_has_initialised_weights(card):
    layer = nn.Linear(8192, 8192)
    # Uniform within 1 / sqrt(8192).
    assert layer.weight[-64:].std().item() == pytest.approx((3 * 8192) ** -0.5, rel=0.02)
    assert layer(torch.ones(8192)).std().item() == pytest.approx(3**-0.5, rel=0.2)
    data = torch.rand(2**22)
    assert data.unique().numel() > 2**21
