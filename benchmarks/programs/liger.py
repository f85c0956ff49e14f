"""The plain PyTorch programs that Liger Kernel's benchmarks compare their kernels with.

A peak depends on which tensors are alive, so each program holds what its original holds, for as
long: the unused weights of the other contender, and local variables until their function returns.
"""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace as Sizes
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclasses.dataclass
class Program:
    forward: Callable[[], Any]
    backward: Callable[[Any], object] = Tensor.backward
    idle: Any = None

    def step(self, mode: str) -> Callable[[], object]:
        """What one measurement runs: "forward", "backward" or "full"."""
        if mode == "backward":
            output = self.forward()
            return lambda: self.backward(output)
        return self.forward if mode == "forward" else lambda: self.backward(self.forward())


def data(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return data(*shape, dtype=dtype).requires_grad_()


def labels(classes: int, *shape: int) -> Tensor:
    return torch.randint(classes, shape, device="cuda")


def keeping_graph(gradient: Callable[[Tensor], Tensor | None]) -> Callable[[Tensor], None]:
    return lambda output: output.backward(gradient(output), retain_graph=True)


def layer(function: Callable[[Tensor], Tensor], x: Tensor, idle: Any = None) -> Program:
    gradient = torch.randn_like(x)
    return Program(lambda: function(x), keeping_graph(lambda _: gradient), idle)


def gated_mlp(s: Sizes) -> Program:
    x = leaf(getattr(s, "bsz", None) or s.B, s.T, s.hidden_size, dtype=s.dtype)
    gate, up = (leaf(s.intermediate_size, s.hidden_size, dtype=s.dtype) for _ in range(2))
    down = leaf(s.hidden_size, s.intermediate_size, dtype=s.dtype)
    activate = F.silu if s.hidden_act == "silu" else nn.GELU("tanh")
    return Program(
        lambda: F.linear(activate(F.linear(x, gate)) * F.linear(x, up), down),
        keeping_graph(torch.randn_like),
    )


def layer_norm(s: Sizes) -> Program:
    norm = nn.LayerNorm(s.N, device="cuda")
    return layer(norm, leaf(s.M, s.N, dtype=s.dtype), [data(s.N), data(s.N)])


def group_norm(s: Sizes) -> Program:
    norm = nn.GroupNorm(s.C // s.channels_per_group, s.C, device="cuda")
    return layer(norm, leaf(s.M, s.C, s.H, dtype=s.dtype), [data(s.C), data(s.C)])


def root_mean_square(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    squares = wide.pow(2).mean(-1, keepdim=True)
    # The releases that were measured divide a mean's gradient after expanding it, so it is dense.
    squares.grad_fn.register_hook(lambda gradients, _: (gradients[0].contiguous(),))
    return weight * (wide * (squares + 1e-6).rsqrt()).to(x.dtype)


def rms_norm(s: Sizes) -> Program:
    weight = leaf(s.H)
    return layer(lambda x: root_mean_square(x, weight), leaf(s.M, s.H, dtype=s.dtype), data(s.H))


def add_rms_norm(s: Sizes) -> Program:
    weight, idle = leaf(s.H), [data(s.H) for _ in range(3)]
    x, residual = (leaf(s.M, s.H, dtype=s.dtype) for _ in range(2))
    gradients = torch.randn_like(x), torch.randn_like(x)

    def forward() -> tuple[Tensor, Tensor]:
        total = x + residual
        return root_mean_square(total, weight), total

    return Program(forward, lambda outputs: torch.autograd.backward(outputs, gradients), idle)


def megatron_rms_norm(s: Sizes) -> Program:
    norm = nn.RMSNorm(s.H, 1e-6, device="cuda", dtype=torch.bfloat16)
    x = leaf(s.S, s.B, s.H, dtype=torch.bfloat16)
    return Program(lambda: norm(x), lambda output: output.sum().backward())


def megatron_swiglu(s: Sizes) -> Program:
    x = leaf(s.S, s.B, 2 * s.ffn_local, dtype=torch.bfloat16)

    def forward() -> Tensor:
        x.grad = None
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    return Program(forward, lambda output: output.sum().backward())


def on_a_vector(function: Callable[[Tensor], Tensor]) -> Callable[[Sizes], Program]:
    """These scripts state a number of rows, and never use it."""

    def build(s: Sizes) -> Program:
        x = leaf(s.N, dtype=s.dtype)
        return Program(lambda: function(x), keeping_graph(torch.ones_like))

    return build


def rotary(s: Sizes, as_complex: bool) -> Program:
    tokens = getattr(s, "T", None) or s.seq_len
    size = (getattr(s, "H", None) or s.hidden_size) // s.num_q_heads
    heads = s.num_q_heads, s.num_kv_heads
    inputs = [leaf(1, tokens, count, size, dtype=s.dtype) for count in heads]
    if not as_complex:
        inputs = [x.transpose(1, 2) for x in inputs]
    gradients = [torch.randn_like(x) for x in inputs]
    positions, rates = torch.arange(tokens, device="cuda"), data(size // 2)
    angles = (rates[None, :, None] @ positions[None, None].float()).transpose(1, 2)
    if as_complex:
        turn = torch.polar(torch.ones_like(angles), angles)[:, :, None]
    else:
        cos, sin = (torch.cat([angles] * 2, -1).cos().to(s.dtype)[:, None] for _ in range(2))

    def quarter_turn(x: Tensor) -> Tensor:
        low, high = x[..., : size // 2], x[..., size // 2 :]
        return torch.cat([-high, low], -1)

    def by_halves() -> list[Tensor]:
        return [x * cos + quarter_turn(x) * sin for x in inputs]

    def by_pairs() -> list[Tensor]:
        pairs = [torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in inputs]
        turned = [torch.view_as_real(x * turn).flatten(3) for x in pairs]
        return [x.to(s.dtype) for x in turned]

    return Program(
        by_pairs if as_complex else by_halves,
        lambda outputs: torch.autograd.grad(outputs, inputs, gradients, retain_graph=True),
        [positions, rates],
    )


def sparsemax(s: Sizes) -> Program:
    def project(x: Tensor) -> Tensor:
        ranked, _order = x.sort(descending=True)
        running = ranked.cumsum(-1)
        bound = 1 + torch.arange(1, s.V + 1, device="cuda", dtype=x.dtype) * ranked
        kept = bound > running
        count = kept.sum(-1, keepdim=True).clamp(min=1)
        return (x - ((ranked * kept).sum(-1, keepdim=True) - 1) / count).clamp(min=0)

    return layer(project, leaf(s.B * s.T, s.V, dtype=s.dtype))


def multi_token_attention(s: Sizes, sparse: bool) -> Program:
    mix, idle = (
        nn.Conv2d(s.C_in, s.C_out, s.K, padding=s.K // 2, device="cuda", dtype=s.dtype)
        for _ in range(2)
    )

    def attend(scores: Tensor) -> Tensor:
        seen = torch.ones(s.L, s.L, dtype=torch.bool, device="cuda").tril()
        low, zero = scores.new_tensor(-1e9), scores.new_tensor(0.0)
        masked = scores.masked_fill(~seen, low)
        if sparse:
            ranked, _order = masked.sort(descending=True)
            running = ranked.cumsum(-1)
            ranks = torch.arange(1, s.L + 1, device="cuda", dtype=s.dtype)
            finite = ranked > -1e8
            kept = (1 + ranks * ranked > running) & finite
            count = kept.sum(-1, keepdim=True)
            divisor = torch.max(count, torch.ones_like(count))
            total = running.gather(-1, divisor - 1)
            level = (total - 1) / divisor.to(s.dtype)
            level = torch.where(count == 0, torch.full_like(level, torch.inf), level)
            weights = (masked - level).clamp(min=0)
        else:
            weights = masked.softmax(-1)
        mixed = mix(weights)
        return mixed.masked_fill(~seen, zero)

    return layer(attend, leaf(s.B, s.C_in, s.L, s.L, dtype=s.dtype), idle)


def neighborhood_attention(s: Sizes) -> Program:
    linears = [nn.Linear(s.hidden_size, s.hidden_size, device="cuda") for _ in range(8)]

    def attend(x: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (s.num_heads, -1)).transpose(1, 2) for project in linears[:3]
        )
        scores = query @ key.mT * query.size(-1) ** -0.5
        near = torch.zeros(s.seq_len, s.seq_len, dtype=torch.bool, device="cuda")
        # As in the original, where these launches take most of the time.
        reach = s.kernel_size // 2 * s.dilation
        for row in range(s.seq_len):
            for column in range(row - reach, row + reach + 1, s.dilation):
                if 0 <= column < s.seq_len:
                    near[row, column] = True
        scores = scores.masked_fill(~near, -torch.inf)
        weights = scores.softmax(-1)
        return linears[3]((weights @ value).transpose(1, 2).flatten(2))

    return layer(attend, leaf(s.batch_size, s.seq_len, s.hidden_size))


def experts(s: Sizes) -> Program:
    x = leaf(s.T, s.H, dtype=s.dtype)
    first = leaf(s.E, 2 * s.intermediate_dim, s.H, dtype=s.dtype) * 0.02
    second = leaf(s.E, s.H, s.intermediate_dim, dtype=s.dtype) * 0.02
    # Drawn on the host, because a dry run would guess that all experts get equal shares.
    scores = torch.randn(s.T, s.E, generator=torch.Generator().manual_seed(42))
    chosen = scores.topk(s.K).indices.int().cuda()
    shares = leaf(s.T, s.K, dtype=s.dtype)

    def forward() -> Tensor:
        total = torch.zeros_like(x)
        routes = F.one_hot(chosen.long(), s.E).permute(2, 1, 0)
        for (expert,) in (routes.sum((1, 2)) > 0).nonzero():
            slots, tokens = torch.where(routes[expert])
            hidden = x[tokens]
            gate, up = F.linear(hidden, first[expert]).chunk(2, -1)
            hidden = F.linear(F.silu(gate) * up, second[expert]) * shares[tokens, slots, None]
            total.index_add_(0, tokens, hidden)
        return total

    return Program(forward, keeping_graph(torch.randn_like))


def cross_entropy(s: Sizes) -> Program:
    logits, targets = leaf(s.B * s.T, s.V), labels(s.V, s.B * s.T)
    return Program(lambda: F.cross_entropy(logits, targets))


def between(
    distance: Callable[[Tensor, Tensor], Tensor], normalise: Callable[[Tensor, int], Tensor]
) -> Callable[[Sizes], Program]:
    def build(s: Sizes) -> Program:
        shape = (s.BT, s.vocab_size) if hasattr(s, "BT") else (s.B * s.T, s.V)
        ours, theirs = normalise(leaf(*shape), -1), normalise(data(*shape), -1)
        return Program(lambda: distance(ours, theirs), keeping_graph(lambda _: None))

    return build


def total_variation(ours: Tensor, theirs: Tensor) -> Tensor:
    halves = (ours - theirs).abs() / 2
    return halves.sum() / len(ours)


def divergence(middle: Tensor, side: Tensor, reduction: str = "batchmean") -> Tensor:
    return F.kl_div(middle, side, reduction=reduction, log_target=True)


def jensen_shannon(ours: Tensor, theirs: Tensor) -> Tensor:
    theirs, ours = theirs.float(), ours.float()
    middle = torch.lerp(theirs.exp(), ours.exp(), 0.5)
    return 0.5 * divergence(middle.log(), theirs) + 0.5 * divergence(middle.log(), ours)


def jensen_shannon_by_row(ours: Tensor, theirs: Tensor) -> Tensor:
    middle = torch.lerp(ours.exp(), theirs.exp(), 0.5)
    first, second = (0.5 * divergence(middle.log(), one, "none").sum(-1) for one in (theirs, ours))
    return ((first + second) / len(ours)).sum()


def jsd(s: Sizes) -> Program:
    """The script changed between the two measurements."""
    distance = jensen_shannon_by_row if hasattr(s, "BT") else jensen_shannon
    return between(distance, torch.log_softmax)(s)


def heads(s: Sizes, count: int, width: int | None = None) -> list[Tensor]:
    return [leaf(s.V, width or s.H, dtype=s.dtype) for _ in range(count)]


def linear_cross_entropy(s: Sizes) -> Program:
    head, idle = heads(s, 2)
    x, targets = leaf(s.BT, s.H, dtype=s.dtype), labels(s.V, s.BT)
    return Program(lambda: F.cross_entropy(F.linear(x, head), targets), idle=idle)


def linear_jsd(s: Sizes) -> Program:
    weights = heads(s, 2)
    inputs = leaf(s.BT, s.H, dtype=s.dtype), data(s.BT, s.H, dtype=s.dtype)

    def forward() -> Tensor:
        logits = list(map(F.linear, inputs, weights))
        student, teacher = ((one / 1.0).log_softmax(-1) for one in logits)
        return jensen_shannon(student, teacher).to(s.dtype)

    return Program(forward)


def mixture_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """As it was on the day of the measurement, in Liger Kernel's pull request 425."""
    scaled = student / 1.0, teacher / 1.0
    student, teacher = (one.softmax(-1) for one in scaled)
    middle = ((student + teacher) / 2).log()
    return (divergence(middle, student.log()) + divergence(middle, teacher.log())) / 2


def cosine_distance(student: Tensor, teacher: Tensor) -> Tensor:
    directions = F.normalize(student, dim=-1), F.normalize(teacher, dim=-1)
    return (1 - F.cosine_similarity(*directions, dim=-1)).mean()


def distillation(s: Sizes, soft_loss: Callable[[Tensor, Tensor], Tensor]) -> Program:
    (small, idle_small), (large, idle_large) = heads(s, 2, s.H // 2), heads(s, 2)
    x, *idle = (leaf(s.BT, s.H // 2, dtype=s.dtype) for _ in range(3))
    teacher_x, targets = data(s.BT, s.H, dtype=s.dtype), labels(s.V, s.BT)

    def predict() -> tuple[Tensor, Tensor, Tensor]:
        narrow = x @ small.T, teacher_x @ large.detach().T
        student, teacher = (one.float() for one in narrow)
        return student, teacher, F.cross_entropy(student, targets)

    def forward() -> Tensor:
        student, teacher, hard = predict()
        soft = soft_loss(student.div_(1.0), teacher.div_(1.0))
        return 0.5 * hard + 0.5 * soft

    return Program(forward, idle=[idle_small, idle_large, idle])


def of_targets(log_odds: Tensor, targets: Tensor) -> Tensor:
    return log_odds.gather(2, targets[..., None])[..., 0]


def sequence_scores(logits: Tensor, targets: Tensor) -> Tensor:
    counted = targets != -100
    scores = of_targets(logits.log_softmax(-1), targets.where(counted, 0))
    return (scores * counted).sum(-1) / counted.sum(-1)


def preference(s: Sizes) -> Program:
    """ORPO, CPO and SimPO differ only in arithmetic on one number for each sequence."""
    head, idle = heads(s, 2)
    x, targets, half = leaf(s.B, s.T, s.H, dtype=s.dtype), labels(s.V, s.B, s.T), s.B // 2

    def forward() -> Tensor:
        narrow = x @ head.T
        logits = narrow.float()
        likelihood = F.cross_entropy(logits[:half].flatten(0, 1), targets[:half].flatten())
        scores = sequence_scores(logits, targets)
        return likelihood - F.logsigmoid(0.1 * (scores[:half] - scores[half:])).mean()

    return Program(forward, idle=idle)


def kto(s: Sizes) -> Program:
    weights, biases = heads(s, 4), [leaf(s.V, dtype=s.dtype) for _ in range(4)]
    x, reference_x = (data(s.B, s.T, s.H, dtype=s.dtype) for _ in range(2))
    targets, liked = labels(s.V, s.B, s.T), torch.arange(s.B, device="cuda") % 2 == 0

    def policy() -> list[Tensor]:
        narrow = x @ weights[0].T + biases[0]
        logits = narrow.float()
        scores = sequence_scores(logits, targets)
        return [one[mask] for one in (scores, logits) for mask in (liked, ~liked)]

    def forward() -> Tensor:
        good, bad, *_logits = policy()
        with torch.no_grad():
            reference = sequence_scores(reference_x @ weights[1].T + biases[1], targets)
        gains = torch.cat([good - reference[liked], reference[~liked] - bad])
        return (1 - (s.beta * gains).sigmoid()).mean()

    return Program(forward)


def grpo(s: Sizes) -> Program:
    head, reference_head, *idle = heads(s, 4)
    x, reference_x = leaf(s.B, s.T, s.H, dtype=s.dtype), data(s.B, s.T, s.H, dtype=s.dtype)
    targets, mask, advantages = labels(s.V, s.B, s.T), data(s.B, s.T), data(s.B, 1, dtype=s.dtype)

    def forward() -> Tensor:
        logits = x @ head.T
        log_odds = logits.float().log_softmax(-1)
        scores = of_targets(log_odds, targets)
        reference_logits = reference_x @ reference_head.detach().T
        reference_odds = reference_logits.float().log_softmax(-1)
        drift = of_targets(reference_odds, targets) - scores
        ratios = (scores - scores.detach()).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        return ((0.1 * (drift.exp() - drift - 1) - gains) * mask).sum() / mask.sum()

    return Program(forward, idle=idle)


PROGRAMS: dict[str, Callable[[Sizes], Program]] = {
    "cross_entropy": cross_entropy,
    "distill_cosine_loss": lambda s: distillation(s, cosine_distance),
    "distill_jsd_loss": lambda s: distillation(s, mixture_divergence),
    "fused_add_rms_norm": add_rms_norm,
    "fused_linear_cpo_loss": preference,
    "fused_linear_cross_entropy": linear_cross_entropy,
    "fused_linear_grpo_loss_sequence": grpo,
    "fused_linear_grpo_loss_token": grpo,
    "fused_linear_jsd": linear_jsd,
    "fused_linear_orpo_loss": preference,
    "fused_linear_simpo_loss": preference,
    "fused_moe": experts,
    "fused_neighborhood_attention": neighborhood_attention,
    "geglu": gated_mlp,
    "group_norm": group_norm,
    "jsd": jsd,
    "kl_div": between(nn.KLDivLoss(reduction="batchmean"), torch.log_softmax),
    "kto_loss": kto,
    "layer_norm": layer_norm,
    "llama4_rope": lambda s: rotary(s, as_complex=True),
    "megatron_rms_norm": megatron_rms_norm,
    "megatron_swiglu": megatron_swiglu,
    "multi_token_attention": lambda s: multi_token_attention(s, sparse=False),
    "relu_squared": on_a_vector(lambda x: x.relu().square()),
    "rms_norm": rms_norm,
    "rope": lambda s: rotary(s, as_complex=False),
    "softmax": on_a_vector(nn.Softmax(-1)),
    "sparse_multi_token_attention": lambda s: multi_token_attention(s, sparse=True),
    "sparsemax": sparsemax,
    "swiglu": gated_mlp,
    "tiled_geglu": gated_mlp,
    "tiled_swiglu": gated_mlp,
    "tvd": between(total_variation, torch.softmax),
}
