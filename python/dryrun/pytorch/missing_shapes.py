"""Meta kernels for aten operators that have none in PyTorch, or one that is not a card's."""


def register() -> None:
    pass
