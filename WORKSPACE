workspace(name = "npu_dryrun")

load("//build_defs:system_libraries.bzl", "system_libraries")

system_libraries(name = "system")
