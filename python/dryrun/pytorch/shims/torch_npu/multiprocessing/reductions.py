from dryrun.pytorch import unsimulated

rebuild_npu_tensor = unsimulated.refused(
    f"{__name__}.rebuild_npu_tensor", "processes do not share a virtual card's memory"
)
