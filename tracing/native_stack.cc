#include "tracing/native_stack.h"

#define BOOST_STACKTRACE_USE_BACKTRACE
#include <boost/stacktrace.hpp>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/match.h"

namespace dryrun {
namespace {

// A demangled template starts with its return type, so look at the last word before the arguments.
bool IsInfrastructure(absl::string_view function) {
  size_t start = 0;
  int template_depth = 0;
  for (size_t i = 0; i < function.size() && (function[i] != '(' || template_depth > 0); ++i) {
    if (function[i] == '<') ++template_depth;
    if (function[i] == '>' && template_depth > 0) --template_depth;
    if (function[i] == ' ' && template_depth == 0) {
      if (absl::EndsWith(function.substr(0, i), "operator")) break;
      start = i + 1;
    }
  }
  function.remove_prefix(start);
  return absl::StartsWith(function, "dryrun::") || absl::StartsWith(function, "std::") ||
         absl::StartsWith(function, "boost::") || absl::StartsWith(function, "absl::");
}

Frame Symbolize(const boost::stacktrace::frame& return_address) {
  // One byte back is still inside the call, whose line is wanted.
  const boost::stacktrace::frame call(static_cast<const char*>(return_address.address()) - 1);
  Frame frame{.file = call.source_file(),
              .line = static_cast<int>(call.source_line()),
              .function = call.name(),
              .native = true};
  if (frame.function.empty() || IsInfrastructure(frame.function) ||
      absl::StartsWith(frame.file, "/usr/include/")) {
    frame.origin = Frame::Origin::kFramework;
  } else if (frame.file.empty()) {
    frame.origin = Frame::Origin::kLibrary;
  }
  if (frame.file.empty()) frame.file = frame.function;
  return frame;
}

}  // namespace

StackId CaptureNativeStack() {
  boost::stacktrace::stacktrace trace;
  uint64_t hash = 0;
  for (const auto& frame : trace) hash = absl::HashOf(hash, frame.address());
  return InternStack(hash, [trace = std::move(trace)] {
    Frames frames;
    for (const auto& frame : trace) frames.push_back(Symbolize(frame));
    return frames;
  });
}

}  // namespace dryrun
