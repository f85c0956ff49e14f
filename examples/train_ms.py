"""A Llama-style model in MindSpore's PyNative mode, trained on random tokens on an Ascend card.

dryrun run examples/train_ms.py                 # 6.7 billion parameters
dryrun run examples/train_ms.py --layers 16
"""

import argparse

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops
from mindspore.common.initializer import initializer

DTYPE = ms.bfloat16


def linear(inputs: int, outputs: int) -> nn.Cell:
    return mint.nn.Linear(inputs, outputs, bias=False, dtype=DTYPE)


class RMSNorm(nn.Cell):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = Parameter(initializer("ones", (width,), DTYPE))

    def construct(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight)[0]


class Block(nn.Cell):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.heads = width // 128
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def construct(self, x: Tensor, mask: Tensor) -> Tensor:
        h = self.attention_norm(x)
        attended = ops.flash_attention_score(
            self.query(h), self.key(h), self.value(h), self.heads, attn_mask=mask, sparse_mode=2
        )
        x = x + self.out(attended)
        h = self.mlp_norm(x)
        return x + self.down(mint.nn.functional.silu(self.gate(h)) * self.up(h))


class Model(nn.Cell):
    def __init__(self, layers: int, width: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = Parameter(initializer("normal", (vocabulary, width), DTYPE))
        self.blocks = nn.CellList([Block(width, hidden) for _ in range(layers)])
        self.norm = RMSNorm(width)
        self.head = linear(width, vocabulary)
        # The kernel's compressed form of a causal mask.
        self.mask = Tensor(np.triu(np.ones((2048, 2048), np.bool_), 1))

    def construct(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = mint.nn.functional.embedding(tokens, self.embedding)
        for block in self.blocks:
            x = block(x, self.mask)
        logits = self.head(self.norm(x)).float()
        return mint.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"layers": 32, "width": 4096, "hidden": 11008, "vocabulary": 32000}
    for name, default in {**defaults, "batch": 1, "tokens": 2048, "steps": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    ms.set_device("Ascend")
    model = Model(args.layers, args.width, args.hidden, args.vocabulary)
    optimizer = mint.optim.AdamW(model.trainable_params(), lr=1e-4)
    loss_and_gradients = ms.value_and_grad(model, None, optimizer.parameters)

    def train_step(batch: np.ndarray) -> Tensor:
        loss, gradients = loss_and_gradients(Tensor(batch[:, :-1]), Tensor(batch[:, 1:]))
        optimizer(gradients)
        return loss

    for step in range(args.steps):
        loss = train_step(np.random.randint(args.vocabulary, size=(args.batch, args.tokens + 1)))
        print(f"step {step}: loss {loss}")
    print(f"peak: {ms.runtime.max_memory_allocated() / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
