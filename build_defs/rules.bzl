"""C++ rules with the project's compiler flags."""

# Empty, unless this is an external repository of another workspace.
_ROOT = Label("//:BUILD.bazel").workspace_root

_COPTS = [
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    # GCC takes a type in an included source file for one in a header.
    "-Wno-subobject-linkage",
    # When optimising, it misreads the union inside absl::InlinedVector.
    "-Wno-uninitialized",
    "-Wno-maybe-uninitialized",
] + ([] if _ROOT else ["-Werror"])

def _as_one_file(name, srcs):
    """The headers of protobuf and GoogleMock cost more to compile than the files that use them."""
    native.genrule(
        name = name + "_unity",
        outs = [name + "_unity.cc"],
        cmd = """printf '#include "{}/%s"\\n' {} > $@""".format(native.package_name(), " ".join(srcs)),
    )
    native.cc_library(name = name + "_parts", textual_hdrs = srcs)

def dryrun_library(name, srcs = [], deps = [], **kwargs):
    if srcs:
        _as_one_file(name, srcs)
    native.cc_library(
        name = name,
        srcs = [name + "_unity.cc"] if srcs else [],
        copts = _COPTS,
        deps = deps + ([name + "_parts"] if srcs else []),
        **kwargs
    )

def dryrun_binary(name, **kwargs):
    # Line tables let a host-read warning name its source line.
    native.cc_binary(name = name, copts = _COPTS + ["-g1"], **kwargs)

def dryrun_test(name, srcs, deps, **kwargs):
    _as_one_file(name, srcs)
    native.cc_test(
        name = name,
        size = "small",
        # Unoptimised and under the sanitizers, the property tests take minutes.
        timeout = "long",
        srcs = [name + "_unity.cc"],
        copts = _COPTS + ["-g1"],
        deps = deps + [name + "_parts", "@dryrun_system//:gtest"],
        **kwargs
    )

def dryrun_proto_library(name, srcs):
    """Compiles `srcs` with the system's protoc, which matches the system's runtime.

    Args:
      name: the resulting cc_library.
      srcs: .proto files of this package.
    """
    sources = [src.removesuffix(".proto") + ".pb.cc" for src in srcs]
    headers = [src.removesuffix(".proto") + ".pb.h" for src in srcs]
    native.genrule(
        name = name + "_protoc",
        srcs = srcs,
        outs = sources + headers,
        cmd = "protoc --experimental_allow_proto3_optional -I./{0} --cpp_out=$(GENDIR)/{0} $(SRCS)".format(_ROOT),
    )
    native.cc_library(name = name, srcs = sources, hdrs = headers, deps = ["@dryrun_system//:protobuf"])
