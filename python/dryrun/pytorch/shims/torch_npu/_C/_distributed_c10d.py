from dryrun.pytorch import native

ProcessGroupHCCL = native.module.ProcessGroup
