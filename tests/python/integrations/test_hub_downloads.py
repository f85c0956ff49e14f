"""Weights stay on the Hub, which here is a server on 127.0.0.1."""

import hashlib
import json

import pytest
import safetensors.torch
import torch
import transformers
from local_servers import confined

MIB = 2**20
WEIGHTS = {
    "matrix": torch.full((2048, 2048), 7.0),
    "half": torch.full((512, 512), 7.0, dtype=torch.bfloat16),
    "count": torch.tensor(3),
}

CHECK_WEIGHTS = """
import safetensors.torch, torch
def check(path):
    found = (safetensors.torch.load_file if path.endswith(".safetensors") else torch.load)(path)
    assert {name: (tuple(t.shape), t.dtype) for name, t in found.items()} == {
        "matrix": ((2048, 2048), torch.float32),
        "half": ((512, 512), torch.bfloat16),
        "count": ((), torch.int64),
    }
    assert 0.01 < found["matrix"].std() < 0.03 and 0.01 < found["half"].std() < 0.03
    found["matrix"].npu()
"""


@pytest.fixture
def weights(hub):
    safetensors.torch.save_file(WEIGHTS, hub.folder / "model.safetensors")
    torch.save(WEIGHTS, hub.folder / "model.pth")
    torch.save({"rate": torch.tensor(0.5)}, hub.folder / "training_args.bin")
    (hub.folder / "config.json").write_text("{}")


def downloads(result):
    return {row["target"] for row in result.report["diverted"] if row["action"] == "download"}


def assert_real_download_is_whole(shell, hub, variables, download):
    """`download` is an expression for a folder, evaluated outside any dry run."""
    result = shell.python("-c", confined(f"print({download})"), **variables)
    assert result.status == 0, result.stderr
    for name in ("model.safetensors", "model.pth"):
        got = shell.folder / result.stdout.splitlines()[-1] / name
        assert digest(got) == digest(hub.folder / name)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.usefixtures("weights")
def test_hugging_face_sends_only_headers_and_its_caches_stay_truthful(shell, hub, variables):
    source = """
from huggingface_hub import hf_hub_download, snapshot_download
check(hf_hub_download("me/model", "model.safetensors", headers={"X-Team": "blue"}))
for folder in 2 * [None, "local"]:
    folder = snapshot_download("me/model", local_dir=folder)
    check(f"{folder}/model.safetensors"), check(f"{folder}/model.pth")
    assert torch.load(f"{folder}/training_args.bin")["rate"] == 0.5
"""
    result = shell.run(confined(CHECK_WEIGHTS + source), **variables)
    assert result.status == 0, result.stderr
    assert downloads(result) == {"me/model/model.safetensors", "me/model/model.pth"}
    assert hub.bytes_sent < MIB
    assert next(r for r in hub.requests if "Range" in r.headers).headers["X-Team"] == "blue"
    left = [path for place in ("home", "local") for path in (shell.folder / place).rglob("model.*")]
    assert {path.suffix for path in left} <= {".lock"}
    download = "__import__('huggingface_hub').snapshot_download('me/model', local_dir={!r})"
    assert_real_download_is_whole(shell, hub, variables, download.format("local"))
    assert_real_download_is_whole(shell, hub, variables, download.format(None))


@pytest.mark.usefixtures("weights")
def test_modelscope_sends_only_headers_and_its_cache_stays_truthful(shell, hub, variables):
    pytest.importorskip("modelscope")
    source = """
from modelscope import model_file_download, snapshot_download
check(model_file_download("me/model", "model.pth"))
for folder in 2 * [None, "local"]:
    folder = snapshot_download("me/model", "master", ignore_patterns=["*.h5"], local_dir=folder)
    check(f"{folder}/model.safetensors"), check(f"{folder}/model.pth")
"""
    result = shell.run(confined(CHECK_WEIGHTS + source), **variables)
    assert result.status == 0, result.stderr
    assert downloads(result) == {"me/model/model.safetensors", "me/model/model.pth"}
    assert hub.bytes_sent < MIB
    download = "__import__('modelscope').snapshot_download('me/model')"
    assert_real_download_is_whole(shell, hub, variables, download)


@pytest.mark.usefixtures("weights")
def test_the_report_names_what_had_to_be_downloaded_whole(shell, hub, variables):
    hub.answers_ranges = False
    torch.save(WEIGHTS, hub.folder / "old.bin", _use_new_zipfile_serialization=False)
    (hub.folder / "model.onnx").write_bytes(bytes(9 * MIB))
    (hub.folder / "damaged.safetensors").write_bytes(b"\xff" * 99)
    source = """
from huggingface_hub import snapshot_download
folder = snapshot_download("me/model")
check(f"{folder}/model.safetensors")
for name in ("model.pth", "old.bin"):
    assert torch.load(f"{folder}/{name}", weights_only=False)["matrix"].eq(7).all()
"""
    result = shell.run(confined(CHECK_WEIGHTS + source), **variables)
    assert result.status == 0, result.stderr
    assert downloads(result) == {"me/model/model.safetensors"}
    for name in ("model.pth", "old.bin", "model.onnx", "damaged.safetensors"):
        assert f"me/model/{name} had to be downloaded whole" in json.dumps(result.report)


def test_transformers_loads_a_model_that_has_only_a_bin_file(shell, hub, variables):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    config.save_pretrained(hub.folder)
    torch.save(model.state_dict(), hub.folder / "pytorch_model.bin")
    source = f"""
        import os, transformers
        assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "true"
        model, found = transformers.GPT2LMHeadModel.from_pretrained(
            "me/model", output_loading_info=True
        )
        assert not found["missing_keys"]
        assert model.npu().num_parameters() == {model.num_parameters()}
    """
    result = shell.run(confined(source), **variables)
    assert result.status == 0, result.stderr
    assert downloads(result) == {"me/model/pytorch_model.bin"}
    assert hub.bytes_sent < MIB
