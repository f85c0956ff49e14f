"""The releases that the tests pass on, by the name of their distribution."""

TESTED: dict[str, tuple[str, ...]] = {
    "python": ("3.10", "3.11", "3.12", "3.13"),
    "torch": ("2.7", "2.9", "2.10", "2.12", "2.14", "2.16"),
    "mindspore": ("2.9", "2.10"),
}
