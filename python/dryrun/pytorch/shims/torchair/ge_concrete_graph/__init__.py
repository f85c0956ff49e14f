"""Where older releases of torchair keep the names of torchair.ge."""

from torchair import ge as ge_apis

__all__ = ["ge_apis"]
