"""On a card this import gives Inductor its NPU kernels. In a dry run, graphs run unfused."""

from dryrun.pytorch import unsimulated

__getattr__ = unsimulated.other_names(__name__)
