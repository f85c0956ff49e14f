"""One of two pipeline stages of Qwen3-0.6B under MindSpeed-LLM. Argument: first or last.

It is rebuilt from the operators that an Ascend profile lists, in their order: two micro-batches of
4,096 tokens in bf16, fp32 gradients, and half of a distributed AdamW. Collectives are left out,
because they allocated nothing. npu_rotary_mul stands in for MindSpeed's own rotary operator.
"""

import sys
from typing import Any

import torch
import torch_npu
from torch import Tensor

IS_FIRST = sys.argv[1] == "first"
TOKENS, WIDTH, VOCABULARY, LAYERS = 4096, 1024, 151936, 14
HEAD, GROUPS, HIDDEN = 128, 8, 3072


def parameter(*shape: int) -> Tensor:
    weight = torch.empty(shape, dtype=torch.bfloat16, device="npu", requires_grad=True)
    total = torch.zeros(shape, device="npu")

    def accumulate(weight: Tensor) -> None:
        total.add_(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(accumulate)
    return weight


def from_host(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.ones(shape, dtype=dtype).npu()


class Project(torch.autograd.Function):
    """A linear layer that makes its input's gradient before its weight's."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.flatten(0, 1).t() @ x.flatten(0, 1)


class CrossEntropy(torch.autograd.Function):
    """The loss over a shard of the vocabulary, which turns the logits into their own gradient."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.float()
        logits -= logits.max(-1)[0].unsqueeze(-1)
        elsewhere = (labels < 0) | (labels >= VOCABULARY)
        columns = labels.clone() - 0
        columns *= ~elsewhere
        rows = torch.arange(TOKENS, device="npu")
        chosen = logits.flatten(0, 1)[rows, columns.flatten()].clone().view_as(labels)
        chosen *= ~elsewhere
        total = logits.exp_().sum(-1)
        losses = total.log() - chosen
        context.save_for_backward(logits.div_(total.unsqueeze(-1)), elsewhere, columns.flatten())
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        softmax, elsewhere, columns = context.saved_tensors
        rows = torch.arange(TOKENS, device="npu")
        here = 1 - elsewhere.flatten().float()
        softmax.flatten(0, 1)[rows, columns] -= here
        return softmax.mul_(gradient.unsqueeze(-1)), None


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return torch_npu.npu_rms_norm(x, gain)[0]


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    unrotated = x[..., HEAD:]
    cos = (angles.cos() * 1.0).to(x.dtype)
    sin = (angles.sin() * 1.0).to(x.dtype)
    return torch.cat([torch_npu.npu_rotary_mul(x, cos, sin), unrotated], -1)


class Layer:
    def __init__(self) -> None:
        self.gains = [parameter(size) for size in (WIDTH, HEAD, HEAD, WIDTH)]
        self.qkv = parameter(4 * GROUPS * HEAD, WIDTH)
        self.out = parameter(WIDTH, 2 * GROUPS * HEAD)
        self.up = parameter(2 * HIDDEN, WIDTH)
        self.down = parameter(WIDTH, HIDDEN)

    def attend(self, x: Tensor, angles: Tensor) -> Tensor:
        mixed = Project.apply(x, self.qkv).view(TOKENS, 1, GROUPS, 4 * HEAD)
        query, key, value = mixed.split([2 * HEAD, HEAD, HEAD], -1)
        query = norm(query.reshape(TOKENS, 1, -1, HEAD), self.gains[1])
        key = norm(key, self.gains[2])
        heads = [each.flatten(2) for each in (rotate(query, angles), rotate(key, angles), value)]
        return torch_npu.npu_fusion_attention(
            *heads, 2 * GROUPS, "SBH", atten_mask=causal_mask, sparse_mode=2
        )[0]

    def __call__(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + Project.apply(self.attend(norm(x, self.gains[0]), angles), self.out)
        hidden = torch_npu.npu_swiglu(Project.apply(norm(x, self.gains[3]), self.up))
        return x + Project.apply(hidden, self.down)


def check_finite(value: Tensor) -> tuple[Tensor, Tensor]:
    return value.isnan(), value.isinf()


def mean_loss(losses: Tensor, weights: Tensor) -> Tensor:
    tokens = weights.sum()
    both = torch.cat([(losses.flatten() * weights.flatten()).sum().view(1), tokens.view(1)])
    check_finite(both[0])
    both.detach().clone()
    count = both[1].detach().clone().int()
    loss = both[0].clone()
    loss /= count
    loss *= 1
    loss /= 2
    return loss


def receive() -> Tensor:
    return torch.empty(TOKENS, 1, WIDTH, dtype=torch.bfloat16, device="npu")


def forward() -> Tensor:
    x = None if IS_FIRST else receive().requires_grad_()
    tokens, labels, weights, _positions = (
        from_host(1, TOKENS, dtype=dtype)
        for dtype in (torch.int64, torch.int64, torch.float32, torch.int64)
    )
    if IS_FIRST:
        x = (torch.nn.functional.embedding(tokens, table) * 1.0).transpose(0, 1).contiguous()
    angles = torch.outer(torch.arange(TOKENS, device="npu", dtype=torch.float32) + 0, frequencies)
    angles = torch.cat([angles, angles], -1)[:, None, None]
    if IS_FIRST:
        placeholder()
    for layer in layers:
        x = layer(x, angles)
    if IS_FIRST:
        return x
    logits = Project.apply(norm(x, last_gain), table)
    return mean_loss(CrossEntropy.apply(logits, labels.t().contiguous()), weights)


def placeholder() -> Tensor:
    """What the pipeline leaves in place of an output that it has sent on."""
    return torch.empty(1, dtype=torch.bfloat16, device="npu")


def update() -> None:
    for bucket in buckets:
        check_finite(bucket.norm())
        bucket *= 0.5
    from_host(1)
    total = 0.0
    for gradient in counted:
        total += gradient.norm() ** 2.0
    (total**2.0) ** 0.5
    from_host(1)
    for gradient in gradients:
        gradient.copy_(gradient * 0.5)
    torch._fused_adamw_(
        *(masters, gradients, *moments, [], [steps] * len(masters)),
        **{"lr": 1e-4, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8},
        amsgrad=False,
        maximize=False,
    )
    for shard, master in zip(shards, masters, strict=True):
        shard.copy_(master)


def log() -> None:
    flags = [from_host(1) for _ in range(3 if IS_FIRST else 2)]
    if not IS_FIRST:
        mean = (flags[0] + 0) / (flags[1] + 0)
        from_host(1) + mean
        from_host(1)
    for _barrier in range(2):
        torch.empty(1, device="npu")
        torch.ones(1, device="npu")
    if not IS_FIRST:
        from_host(1)
    for timer in torch.zeros(4, 24, device="npu").unbind(1):
        timer[timer > 0]


def step() -> None:
    for bucket in buckets:
        bucket.zero_()
    from_host(1)
    if IS_FIRST:
        outputs = [forward()]
        placeholder()
        outputs.append(forward())
        gradient = receive()
        placeholder()
        outputs.pop(0).backward(gradient)
        outputs.pop().backward(receive())
    else:
        for _ in range(2):
            loss = forward()
            placeholder()
            (loss * loss_scale).backward()
    update()
    log()


layers = [Layer() for _ in range(LAYERS)]
table, last_gain = parameter(VOCABULARY, WIDTH), parameter(WIDTH)
causal_mask = torch.empty(2048, 2048, dtype=torch.bool, device="npu")
frequencies, loss_scale = from_host(HEAD // 2), from_host(1)
steps = from_host(dtype=torch.int64)

# This replica's half of the parameters. The first stage alone counts the tied table in the norm.
own = layers[: LAYERS // 2]
matrices = [each.numel() for layer in own for each in (layer.down, layer.up, layer.qkv, layer.out)]
if IS_FIRST:
    sizes = [*matrices, table.numel() // 2, *[WIDTH, HEAD, HEAD, WIDTH] * len(own)]
else:
    sizes = [*[WIDTH, WIDTH, HEAD, HEAD] * len(own), WIDTH // 2, table.numel() // 2, *matrices]
masters, gradients, *moments = ([torch.empty(n, device="npu") for n in sizes] for _ in range(4))
shards = [each.bfloat16() for each in masters]
counted = [each for each in gradients if IS_FIRST or each.numel() != table.numel() // 2]
buckets = [torch.empty(n, device="npu") for n in (table.numel(), 2 * sum(matrices))]

step()
