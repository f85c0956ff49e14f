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

def _library(name, **attributes):
    arguments = "".join([", {} = {}".format(key, value) for key, value in attributes.items()])
    return 'cc_library(name = "{}", visibility = ["//visibility:public"]{})'.format(name, arguments)

def _system_libraries_impl(ctx):
    # Boost.Stacktrace is header-only. Source lines come from libbacktrace, if the compiler has it.
    has_backtrace = "/" in ctx.execute(["cc", "-print-file-name=libbacktrace.a"]).stdout
    libraries = [_library("stacktrace", linkopts = (["-lbacktrace"] if has_backtrace else []) + ["-ldl"])]
    for name, modules in _PKG_CONFIG_MODULES.items():
        found = ctx.execute(["pkg-config", "--libs"] + modules)
        if found.return_code == 0:
            libraries.append(_library(name, linkopts = [flag for flag in found.stdout.strip().split(" ") if flag]))
        else:
            # Only a build that uses this library fails.
            ctx.file(name + ".cc", "#error pkg-config does not find {}. Install it, and run `bazel sync --configure`.\n".format(name))
            libraries.append(_library(name, srcs = [name + ".cc"]))
    ctx.file("BUILD.bazel", "\n".join(libraries))

_system_libraries = repository_rule(implementation = _system_libraries_impl, configure = True, local = True)

# buildifier: disable=unnamed-macro
def dryrun_dependencies():
    """Defines @dryrun_system, which holds these libraries. Call it from the WORKSPACE file."""
    _system_libraries(name = "dryrun_system")
