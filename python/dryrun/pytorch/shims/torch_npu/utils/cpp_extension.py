from dryrun.pytorch import unsimulated

NpuExtension = unsimulated.refused(
    f"{__name__}.NpuExtension",
    "it builds against CANN. Describe the extension's operators with torch.library.register_fake",
)
