"""Names that a program may import and that cannot have their real effect. Each says so."""

from collections.abc import Callable
from typing import Any, NoReturn

from dryrun import runs


def refused(name: str, reason: str) -> Callable[..., NoReturn]:
    """A function whose result the program would rely on."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"dryrun does not simulate {name}: {reason}")

    return refuse


def note_no_effect(name: str, consequence: str) -> None:
    runs.current().note("no_effect", f"{name} has no effect in a dry run: {consequence}.")


def without_effect(name: str, consequence: str, result: Any = None) -> Callable[..., Any]:
    """A function that the program can do without."""

    def note(*_: Any, **__: Any) -> Any:
        note_no_effect(name, consequence)
        return result

    return note


def other_names(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(f"dryrun does not simulate {module}.{name}")

    return missing
