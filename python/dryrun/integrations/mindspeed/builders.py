"""Gives MindSpeed's builders a substitute for each extension, in place of compiling it."""

from typing import Any

from dryrun.integrations.mindspeed import extensions
from dryrun.patching import ACCURACY, Wrap, Wrapper


class _Extension:
    """Some are loaded on import, so a missing one fails only when it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> Any:
        if function.startswith("__"):
            raise AttributeError(function)
        if function not in extensions.FUNCTIONS.get(self._name, {}):
            raise NotImplementedError(
                f"dryrun does not simulate {function} of MindSpeed's extension {self._name}. "
                "Turn off the option that uses it."
            )
        return extensions.FUNCTIONS[self._name][function]


def _load(_original: Wrapper, builder: Any, /, *_args: Any, **_kwargs: Any) -> Any:
    return _Extension(builder.name)


PATCHES = [
    Wrap(ACCURACY, "mindspeed.op_builder.builder:MindSpeedOpBuilder.load", _load),
    Wrap(ACCURACY, "mindspeed.op_builder.atb_builder:AtbOpBuilder.load", _load),
]
