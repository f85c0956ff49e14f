from dryrun.pytorch import unsimulated
from torchair import ge

_is_symlist = unsimulated.refused(f"{__name__}._is_symlist", ge.NO_GRAPH)
