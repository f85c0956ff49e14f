"""Unmodified library code runs to its end. Small models also run for real on the CPU."""

import pytest
import torch
import transformers
from torch import nn

pytestmark = pytest.mark.usefixtures("card")

SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
EXPERTS = {"num_key_value_heads": 4, "num_experts_per_tok": 2}


def llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**SMALL, **changes}))


def rows(count=16, length=32):
    return [
        {"input_ids": (ids := torch.randint(3, 512, (length,))), "labels": ids}
        for _ in range(count)
    ]


def held(parameters):
    """At least their bytes, and at most the padding and rounding of small blocks more."""
    sizes = [weight.numel() * weight.element_size() for weight in parameters]
    return pytest.approx(sum(sizes) + 512 * len(sizes), abs=512 * len(sizes))


def assert_adam_trained(card, parameters, steps):
    assert card.report.steps == steps
    parameters = [weight for weight in parameters if weight.requires_grad]
    assert all(weight.is_npu for weight in parameters)
    state = card.report.ranks[0].peak.optimizer_state_bytes
    assert state == pytest.approx(2 * held(parameters).expected, abs=2048 * len(parameters))


def test_libraries_detect_an_npu():
    import accelerate

    assert transformers.utils.is_torch_npu_available()
    assert accelerate.utils.is_npu_available()


@pytest.fixture
def fresh_accelerate():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer(card, tmp_path, precision):
    model = llama()
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        num_train_epochs=1,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        max_grad_norm=1.0,
        **{precision: True},
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows(), eval_dataset=rows(4))
    assert 0 < trainer.train().training_loss < 100
    assert_adam_trained(card, model.parameters(), steps=4)
    card.finish()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.usefixtures("fresh_accelerate")
def test_sft_with_lora(card):
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1, "a": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = trl.SFTTrainer(
        llama(),
        trl.SFTConfig("out", max_steps=3, per_device_train_batch_size=2, logging_steps=1),
        train_dataset=datasets.Dataset.from_dict({"text": ["a " * n for n in range(5, 13)]}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
        ),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
    )
    trainer.train()
    assert_adam_trained(card, trainer.model.parameters(), steps=3)


@pytest.mark.usefixtures("fresh_accelerate")
def test_accelerate_with_loader_workers_and_pinned_memory(card):
    import accelerate

    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    model = llama()
    loader = torch.utils.data.DataLoader(rows(8), batch_size=2, num_workers=2, pin_memory=True)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_adam_trained(card, model.parameters(), steps=4)


def test_lightning(card, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_end(self):
            assert_adam_trained(card, self.parameters(), steps=4)

    trainer = lightning.Trainer(max_epochs=1, logger=False, precision="bf16-mixed")
    trainer.fit(Task(), torch.utils.data.DataLoader(rows(8), batch_size=2))
    assert card.report.steps == 4
    card.finish()
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize("padded", [False, True])
def test_a_mask_is_read_exactly(card, padded):
    tokens, mask = torch.randint(512, (2, 64)), torch.ones(2, 64, dtype=torch.int64)
    mask[0, :5] = not padded
    llama().npu()(tokens.npu(), mask.npu(), labels=tokens.npu()).loss.backward()
    assert not any(read.guessed for read in card.report.host_reads)
    assert not card.report.findings


@pytest.mark.parametrize("strategy", [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}])
def test_generation_runs_to_its_limit_with_a_growing_cache(strategy):
    prompt = torch.randint(3, 512, (2, 7), device="npu")
    output = (
        llama().npu().generate(prompt, max_new_tokens=40, return_dict_in_generate=True, **strategy)
    )
    assert output.sequences.shape == (2, 47)
    assert torch.equal(output.sequences[:, :7], prompt)
    assert output.past_key_values.get_seq_length() == 46


@pytest.mark.parametrize("implementation", ["eager", None])
@pytest.mark.parametrize(
    "config",
    [
        transformers.MixtralConfig(**SMALL, **EXPERTS, num_local_experts=8),
        transformers.Qwen2MoeConfig(**SMALL, **EXPERTS, num_experts=8, moe_intermediate_size=64),
    ],
    ids=lambda config: config.model_type,
)
def test_tokens_reach_every_expert(config, implementation):
    # Before release 5 there is one implementation, with a module for each expert.
    has_choice = not transformers.__version__.startswith("4.")
    options = {"experts_implementation": implementation} if has_choice else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).npu()
    block = next(part for part in model.model.layers[0].children() if hasattr(part, "experts"))
    loads = []
    if has_choice:
        block.experts.register_forward_pre_hook(
            lambda _, args: loads.extend(args[1].flatten().bincount().tolist())
        )
    else:
        for expert in block.experts:
            expert.register_forward_pre_hook(lambda _, args: loads.append(len(args[0])))
    tokens = torch.randint(512, (2, 256), device="npu")
    model(tokens, labels=tokens).loss.backward()
    assert loads == [128] * 8
    assert all(weight.grad is not None for weight in model.parameters())


def tokens():
    return torch.randint(3, 512, (2, 16))


def bert():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))
    return model, {
        "input_ids": tokens(),
        "attention_mask": (tokens() > 99).long(),
        "labels": tokens(),
    }


def t5():
    config = transformers.T5Config(
        vocab_size=512, d_model=64, d_ff=64, num_layers=1, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config), {
        "input_ids": tokens(),
        "labels": tokens(),
    }


def vit():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=64))
    return model, {"pixel_values": torch.rand(2, 3, 64, 64), "labels": torch.tensor([0, 1])}


def whisper():
    config = transformers.WhisperConfig(
        encoder_layers=1, decoder_layers=1, max_source_positions=50, d_model=96
    )
    inputs = {"input_features": torch.rand(2, 80, 100), "labels": tokens()}
    return transformers.WhisperForConditionalGeneration(config), inputs


def timm_swin():
    import timm

    # Its constructor reads a linspace, for the drop rates.
    with torch.device("npu"):
        model = timm.create_model(
            "swin_tiny_patch4_window7_224", depths=(1, 1), num_heads=(3, 6), img_size=56
        )
    return model.cpu(), {"x": torch.rand(2, 3, 56, 56)}


def torchvision_mobilenet():
    import torchvision

    return torchvision.models.mobilenet_v3_small(), {"x": torch.rand(2, 3, 64, 64)}


def recurrent():
    return nn.LSTM(8, 16, num_layers=2, bidirectional=True), {"input": torch.rand(5, 2, 8)}


@pytest.mark.parametrize(
    "make", [bert, t5, vit, whisper, timm_swin, torchvision_mobilenet, recurrent]
)
def test_outputs_and_gradients_are_shaped_as_on_the_cpu(make):
    def train_on(device):
        model.zero_grad()
        output = model.to(device)(**{name: value.to(device) for name, value in inputs.items()})
        tensors = [
            t for t in torch.utils._pytree.tree_leaves(output) if isinstance(t, torch.Tensor)
        ]
        tensors[0].sum().backward()
        tensors += [weight.grad for weight in model.parameters() if weight.grad is not None]
        return [(tensor.shape, tensor.dtype) for tensor in tensors]

    model, inputs = make()
    assert train_on("cpu") == train_on("npu")


def test_box_suppression_is_exact_or_keeps_every_box():
    from torchvision.ops import nms

    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]], device="npu")
    assert nms(boxes, torch.tensor([0.9, 0.8, 0.7], device="npu"), 0.5).tolist() == [0, 2]
    assert len(nms(boxes, torch.rand(3, device="npu"), 0.5)) == 3


def test_losses_and_layers_that_read_lengths():
    odds = torch.randn(50, 4, 2000, device="npu", requires_grad=True)
    lengths = torch.full((4,), 10, device="npu")
    nn.functional.ctc_loss(
        odds, torch.ones(4, 10, device="npu").long(), 5 * lengths, lengths
    ).backward()
    assert odds.grad.shape == odds.shape
    encoder = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, batch_first=True), 1).npu().eval()
    )
    with torch.no_grad():
        padding = torch.arange(9, device="npu").expand(2, 9) > 5
        assert encoder(torch.randn(2, 9, 64).npu(), src_key_padding_mask=padding).shape == (
            2,
            9,
            64,
        )


def test_a_diffusers_pipeline():
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to("npu")
    assert torch.npu.memory_allocated() == held(unet.parameters())
    assert pipeline(num_inference_steps=3).images[0].size == (32, 32)
