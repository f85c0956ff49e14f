"""The path that torchair's examples import CompilerConfig from."""

from torchair import CompilerConfig

__all__ = ["CompilerConfig"]
