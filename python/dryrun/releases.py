"""The releases that the tests pass on, by the name of their distribution."""

TESTED: dict[str, tuple[str, ...]] = {
    "python": ("3.11",),
    "torch": ("2.16",),
    "mindspore": ("2.10",),
}
