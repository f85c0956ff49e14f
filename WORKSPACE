workspace(name = "npu_dryrun")

load("//build_defs:dependencies.bzl", "dryrun_dependencies")

dryrun_dependencies()
