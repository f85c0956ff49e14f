"""The releases that the tests pass on, by the name of their distribution."""

TESTED: dict[str, tuple[str, ...]] = {
    "python": ("3.10", "3.11"),
    "torch": ("2.7", "2.10", "2.16"),
    "mindspore": ("2.9", "2.10"),
}
