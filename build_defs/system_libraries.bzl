"""Abseil, protobuf, Boost.Stacktrace, GoogleTest and Google Benchmark as the system installed them."""

_PKG_CONFIG_MODULES = {
    "abseil": [
        "absl_btree",
        "absl_cleanup",
        "absl_flat_hash_map",
        "absl_flat_hash_set",
        "absl_node_hash_map",
        "absl_statusor",
        "absl_str_format",
    ],
    "benchmark": ["benchmark"],
    "gtest": ["gmock", "gtest_main"],
    "protobuf": ["protobuf"],
}

def _library(name, linkopts):
    return 'cc_library(name = "{}", linkopts = {}, visibility = ["//visibility:public"])'.format(name, linkopts)

def _system_libraries_impl(ctx):
    # Boost.Stacktrace is header-only over GCC's libbacktrace.
    libraries = [_library("stacktrace", ["-lbacktrace", "-ldl"])]
    for name, modules in _PKG_CONFIG_MODULES.items():
        found = ctx.execute(["pkg-config", "--libs"] + modules)
        if found.return_code != 0:
            fail("{} is not installed; `make setup` installs it.\n{}".format(name, found.stderr))
        libraries.append(_library(name, [flag for flag in found.stdout.strip().split(" ") if flag]))
    ctx.file("BUILD.bazel", "\n".join(libraries))

system_libraries = repository_rule(implementation = _system_libraries_impl, local = True)
