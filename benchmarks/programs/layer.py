"""One layer, forward and backward three times with its gradients kept, as Liger Kernel measures.

Arguments: the name of a function below, and its size.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Linear, functional

Forward = Callable[[], Tensor]

WIDTH = 4096
ON_CARD = {"device": torch.accelerator.current_accelerator(), "dtype": torch.bfloat16}


def classes(count: int, rows: int) -> Tensor:
    return torch.randint(count, [rows], device=ON_CARD["device"])


def loss(vocabulary: int) -> Forward:
    scores = torch.randn(16384, vocabulary, device=ON_CARD["device"]).requires_grad_()
    wanted = classes(vocabulary, len(scores))
    return lambda: functional.cross_entropy(scores, wanted)


def head_and_loss(tokens: int) -> Forward:
    # The benchmark also holds the head that it compares with.
    heads = [Linear(WIDTH, 128256, bias=False, **ON_CARD) for _ in range(2)]
    states = torch.randn(tokens, WIDTH, **ON_CARD).requires_grad_()
    wanted = classes(128256, tokens)
    return lambda: functional.cross_entropy(heads[0](states), wanted)


def swiglu(length: int) -> Forward:
    """Llama-2-7B's feed-forward layer, on a batch of four."""
    states = torch.randn(4, length, WIDTH, **ON_CARD).requires_grad_()
    sizes = [(WIDTH, 11008), (WIDTH, 11008), (11008, WIDTH)]
    gate, up, down = (Linear(*size, bias=False, **ON_CARD) for size in sizes)
    return lambda: down(functional.silu(gate(states)) * up(states))


def depth_attention(tokens: int) -> Forward:
    """Each token attends to its own states in eight earlier blocks, with RMS-normed keys."""
    states = torch.randn(8, 1, tokens, WIDTH, **ON_CARD).requires_grad_()
    query, gain = torch.randn(WIDTH, **ON_CARD), torch.randn(WIDTH, **ON_CARD)

    def attend() -> Tensor:
        exact = states.float()
        root_mean_square = (exact.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()
        keys = (exact / root_mean_square).bfloat16() * gain
        shares = torch.einsum("w,lbtw->lbt", query.float(), keys.float()).softmax(0)
        return torch.einsum("lbt,lbtw->btw", shares, states.float()).bfloat16()

    return attend


def differentiate(result: Tensor) -> None:
    if result.dim() == 0:
        result.backward()
    else:
        result.backward(torch.randn_like(result), retain_graph=True)


forward = globals()[sys.argv[1]](int(sys.argv[2]))
for _ in range(3):
    differentiate(forward())
