"""C++ rules with the project's compiler flags."""

_COPTS = ["-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]

def dryrun_library(name, **kwargs):
    native.cc_library(name = name, copts = _COPTS, **kwargs)

def dryrun_binary(name, **kwargs):
    # Line tables let a host-read warning name its source line.
    native.cc_binary(name = name, copts = _COPTS + ["-g1"], **kwargs)

def dryrun_test(name, srcs, deps, **kwargs):
    """A test that compiles `srcs` as one file, because GoogleMock's headers cost more than a suite.

    Args:
      name: the resulting cc_test.
      srcs: .cc files of this package.
      deps: libraries beside GoogleTest.
      **kwargs: passed to cc_test.
    """
    native.genrule(
        name = name + "_unity",
        srcs = srcs,
        outs = [name + "_unity.cc"],
        cmd = """printf '#include "%s"\\n' $(SRCS) > $@""",
    )
    native.cc_library(name = name + "_suites", textual_hdrs = srcs)
    native.cc_test(
        name = name,
        size = "small",
        srcs = [name + "_unity.cc"],
        # GCC takes a fixture in an included file for one in a header.
        copts = _COPTS + ["-g1", "-Wno-subobject-linkage"],
        deps = deps + [name + "_suites", "@system//:gtest"],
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
        cmd = "protoc --cpp_out=$(GENDIR) $(SRCS)",
    )
    native.cc_library(name = name, srcs = sources, hdrs = headers, deps = ["@system//:protobuf"])
