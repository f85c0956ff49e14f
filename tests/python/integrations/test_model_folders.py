"""Models load from local folders whose weights are missing, or too large to read."""

import json

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import dryrun

SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
LLAMA_70B = transformers.LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    dtype="bfloat16",
)
LLAMA_70B_PARAMETERS = 68_976_648_192  # as Llama 2's checkpoint has
CONFIG_ONLY = "lacks the model's weights"


def described(model):
    """Tied weights are listed once, so this also shows which are tied."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [(name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in tensors]


def load_on_new_card(folder, **options):
    with dryrun.simulate() as run:
        model, found = AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, **options
        )
        assert not any(found.values())
        description = described(model)
        del model
    return description, run.report


@pytest.mark.parametrize("options", [{}, {"dtype": "auto", "device_map": "npu"}, {"dtype": "half"}])
@pytest.mark.parametrize(
    "config",
    [
        transformers.Qwen2Config(**SMALL, tie_word_embeddings=True),
        transformers.MixtralConfig(**SMALL),
    ],
    ids=["tied", "experts"],
)
def test_a_config_alone_loads_as_the_whole_checkpoint_does(tmp_path, config, options):
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    expected, whole = load_on_new_card(tmp_path, **options)
    (tmp_path / "model.safetensors").unlink()
    description, report = load_on_new_card(tmp_path, **options)
    assert description == expected
    assert CONFIG_ONLY in str(report).replace("\\", "")
    assert CONFIG_ONLY not in str(whole).replace("\\", "")
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("shards", ["missing", "pointers"])
def test_an_index_without_its_shards(tmp_path, shards):
    model = AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SMALL))
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink() if shards == "missing" else shard.write_text(POINTER)
    assert load_on_new_card(tmp_path)[0] == described(model)


def test_weights_that_a_real_run_would_not_find_are_still_an_error(tmp_path):
    AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SMALL)).save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"model\.fp16\.safetensors"):
        load_on_new_card(tmp_path, variant="fp16")


def test_a_diffusers_model_loads_from_its_config(tmp_path):
    import diffusers

    model = diffusers.AutoencoderKL()
    model.save_config(tmp_path / "vae")
    with dryrun.simulate() as run:
        loaded = diffusers.AutoencoderKL.from_pretrained(
            tmp_path, subfolder="vae", variant="fp16", torch_dtype=torch.half
        )
    assert described(loaded) == described(model.half())
    assert CONFIG_ONLY in str(run.report).replace("\\", "")


def test_large_models_take_little_host_memory(shell):
    LLAMA_70B.save_pretrained(shell.folder / "dense")
    # Its 128 experts in each layer are merged as they load.
    transformers.Qwen3MoeConfig(num_hidden_layers=4).save_pretrained(shell.folder / "experts")
    result = shell.run(f"""
        import resource, torch, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        assert load("dense", dtype="float32").num_parameters() == {LLAMA_70B_PARAMETERS}
        load("experts").model.norm.npu()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 * 2**20
    """)
    assert result.status == 0, result.stderr


def test_a_large_bin_file_is_not_read(tmp_path):
    config = transformers.LlamaConfig(**{**SMALL, "vocab_size": 2**21 + 2**10})
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    # The file is over 1 GiB of zeros, and sparse.
    with torch.serialization.skip_data():
        weights = {name: torch.empty(tensor.shape) for name, tensor in shapes.items()}
        torch.save(weights, tmp_path / "pytorch_model.bin")
    with dryrun.simulate():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
        assert 0.01 < model.lm_head.weight[:1024].std() < 0.03
        assert not model.model.norm.weight.any()
        assert not torch.load(tmp_path / "pytorch_model.bin")["lm_head.weight"][:1024].any()


SEVEN_BILLION = transformers.LlamaConfig(num_hidden_layers=4, dtype="bfloat16")
# Two embeddings, four layers of attention, MLP and norms, and the last norm.
ITS_BYTES = 2 * (2 * 32000 * 4096 + 4 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 4096)


def test_zero_3_loads_a_shard_of_each_weight(shell):
    SEVEN_BILLION.save_pretrained(shell.folder / "model")
    settings = {"train_batch_size": 8, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    source = f"""
        import deepspeed, transformers
        from transformers.integrations import HfDeepSpeedConfig
        deepspeed.init_distributed()
        keep = HfDeepSpeedConfig({settings})
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            "model", dtype="auto", output_loading_info=True
        )
        assert not found["missing_keys"] and not found["error_msgs"], found
        assert sum(p.ds_tensor.nbytes for p in model.parameters()) == {ITS_BYTES // 8}
    """
    result = shell.run(source, "--cards", "8", "--ranks", "0")
    assert result.status == 0, result.stderr
    assert CONFIG_ONLY in json.dumps(result.report)


def test_fsdp_loads_on_rank_0_alone(shell):
    SEVEN_BILLION.save_pretrained(shell.folder / "model")
    source = f"""
        import torch, transformers
        torch.distributed.init_process_group("hccl")
        model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="auto")
        assert sum(p.nbytes for p in model.parameters()) == {ITS_BYTES}
        if torch.distributed.get_rank() == 0:
            assert 0.01 < model.lm_head.weight[:64].std() < 0.03
        model.to_empty(device="npu")
    """
    fsdp = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    result = shell.run(source, "--cards", "2", "--ranks", "0,1", **fsdp)
    assert result.status == 0, result.stderr
