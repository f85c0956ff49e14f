"""On a card ATB's operators are loaded at first use."""


def _register_atb_extensions() -> None:
    """A dry run defines them as it starts."""
