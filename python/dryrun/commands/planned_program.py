"""The program that `dryrun plan` runs: a transformers model, trained or served in the usual way."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dryrun import session
from dryrun.commands.plan import NOTE
from dryrun.errors import SetupError
from dryrun.pytorch import native

_STEPS = 3
_USUAL_LENGTH = 2048
_MOST_LAYERS = 1000
_LARGEST_CONFIG = 16 * 2**20
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


def _load_config(model: str) -> Any:
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    try:
        if not (Path(model).exists() or model.endswith(".json")):
            return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        if path.stat().st_size > _LARGEST_CONFIG:
            raise ValueError("it is over 16 MiB")
        fields = json.loads(path.read_bytes())
        kind = fields.get("model_type") if isinstance(fields, dict) else None
        if kind not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers knows no model_type {kind!r}")
        return transformers.CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:  # transformers and the Hub have many kinds
        cause = " ".join(str(error).split())[:300]
        raise SetupError(f"cannot read the configuration of {model}: {cause}") from error


def _auto_class(config: Any) -> Any:
    kinds = ["CausalLM", "MaskedLM"]
    if any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
        kinds.reverse()
    for kind in ["Seq2SeqLM"] if getattr(config, "is_encoder_decoder", False) else kinds:
        auto_class = getattr(transformers, f"AutoModelFor{kind}")
        if type(config) in auto_class._model_mapping:
            return auto_class
    raise SetupError(
        f"plan takes language models, and {config.model_type} is none; use `dryrun fit` on a script"
    )


def _describe(recipe: SimpleNamespace, model: Any) -> None:
    count = model.num_parameters()
    size = f"{count / 1e9:.2f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"
    work = {
        "train": "full training with AdamW",
        "lora": f"rank-{recipe.lora_rank} LoRA on all linear layers with AdamW",
        "inference": "inference with a full KV cache",
    }[recipe.mode]
    weights = f"{recipe.dtype} weights"
    if recipe.mixed_precision:
        weights = f"fp32 weights computed in {recipe.dtype}"
    notes = [
        f"{type(model).__name__}, {size} parameters: {work}; batch {recipe.batch} of "
        f"{recipe.length} tokens; {weights};{' checkpointing;' if recipe.checkpointing else ''} "
        f"sharding: {recipe.sharding}."
    ]
    if recipe.length > recipe.longest:
        notes.append(f"Warning: the model is configured for at most {recipe.longest} tokens.")
    if getattr(model.config, "quantization_config", None):
        notes.append(f"Warning: quantization is left out; the weights count as {recipe.dtype}.")
    for note in notes:
        session.current().note("planned_job", NOTE + note)


def _shard_fully(model: Any, layer_classes: Any, compute_dtype: torch.dtype | None) -> None:
    policy = MixedPrecisionPolicy(param_dtype=compute_dtype)
    layers = [module for module in model.modules() if type(module).__name__ in layer_classes]
    for part in [*reversed(layers), model]:
        fully_shard(part, mp_policy=policy)


def _split_tensors(model: Any, device: Any, cards: int) -> None:
    """Follows the model's own plan. Embeddings and the output layer stay whole on every card."""
    config = model.config.get_text_config()
    styles = {
        name: style
        for name, style in (config.base_model_tp_plan or {}).items()
        if not style.startswith(("replicated", "embedding"))
    }
    if not styles or not set(styles.values()) <= set(_STYLES):
        raise SetupError(
            f"{config.model_type} does not fit one card, and has no plain tensor-parallel plan; "
            "use --sharding fsdp or none"
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % cards:
        raise ValueError(f"{cards} cards do not divide the {heads} key-value heads")
    mesh = dist.init_device_mesh(device.type, (cards,))
    plan = {name: _STYLES[style]() for name, style in styles.items()}
    parallelize_module(model.get_decoder(), mesh, plan)


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor


def _build(recipe: SimpleNamespace, config: Any, device: Any, cards: int) -> Any:
    dtype = getattr(torch, _DTYPES.get(recipe.dtype, recipe.dtype))
    # As large jobs do, so that no card ever holds the whole model.
    with torch.device("meta"):
        model = _auto_class(config).from_config(
            config, dtype=torch.float32 if recipe.mixed_precision else dtype
        )
        _describe(recipe, model)
        layer_classes = model._no_split_modules or ()
        if recipe.checkpointing:
            model.gradient_checkpointing_enable()
        if recipe.mode == "lora":
            import peft

            adapters = peft.LoraConfig(r=recipe.lora_rank, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters)
    if cards > 1 and recipe.sharding == "fsdp":
        _shard_fully(model, layer_classes, dtype if recipe.mixed_precision else None)
    elif cards > 1:
        _split_tensors(model, device, cards)
    # In place, so that tied weights stay one tensor.
    for tensor in (*model.parameters(), *model.buffers()):
        placed = torch.empty_like(tensor, device=device)
        native.module.tag_parameter(_local(placed))
        if isinstance(tensor, torch.nn.Parameter):
            placed = torch.nn.Parameter(placed, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, placed)
    return model, dtype


def _adamw_on_shards(weights: list[Any]) -> Callable[[], None]:
    """The same kernels as AdamW on DTensors, whose dispatch is quadratic in their number."""

    shards = [_local(weight) for weight in weights]
    optimizer = torch.optim.AdamW(shards)

    def step() -> None:
        for shard, weight in zip(shards, weights, strict=True):
            shard.grad = _local(weight.grad)
        optimizer.step()
        for tensor in (*shards, *weights):
            tensor.grad = None

    return step


def _train(model: Any, tokens: torch.Tensor, autocast_to: torch.dtype | None) -> None:
    model.train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    step = None
    for _ in range(_STEPS):
        with torch.autocast(tokens.device.type, autocast_to, enabled=autocast_to is not None):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        # FSDP settles its shards in the first forward pass.
        step = step or _adamw_on_shards(weights)
        step()


@torch.no_grad()
def _infer(model: Any, tokens: torch.Tensor) -> None:
    model.eval()
    if model.can_generate():
        # The whole prompt at once, and then one token against the full cache.
        model.generate(tokens[:, :-1], min_new_tokens=2, max_new_tokens=2, do_sample=False)
    else:
        model(input_ids=tokens)


def main() -> None:
    recipe = SimpleNamespace(**json.loads(sys.argv[1]))
    config = _load_config(recipe.model)
    text = config.get_text_config()
    if getattr(text, "num_hidden_layers", 0) > _MOST_LAYERS:
        raise SetupError(f"{recipe.model} has over {_MOST_LAYERS} layers, which plan does not take")
    text.use_cache = recipe.mode == "inference"
    recipe.longest = getattr(text, "max_position_embeddings", None) or sys.maxsize
    recipe.length = recipe.length or min(_USUAL_LENGTH, recipe.longest)
    cards = int(os.environ["WORLD_SIZE"])
    device = torch.accelerator.current_accelerator()
    if cards > 1:
        dist.init_process_group()
    model, dtype = _build(recipe, config, device, cards)
    tokens = torch.randint(text.vocab_size, (recipe.batch, recipe.length)).to(device)
    if recipe.mode == "inference":
        _infer(model, tokens)
    else:
        casts = recipe.mixed_precision and cards == 1 and dtype != torch.float32
        _train(model, tokens, dtype if casts else None)


if __name__ == "__main__":
    main()
