#include "tracing/native_stack.h"

// Debian's and Ubuntu's GCC come with libbacktrace. Most other compilers do not.
#if __has_include(<backtrace.h>)
#include <backtrace.h>
#else
#include <dlfcn.h>
#endif

#include <algorithm>
#include <boost/core/demangle.hpp>
#include <boost/stacktrace.hpp>
#include <cstdint>
#include <iterator>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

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

#if __has_include(<backtrace.h>)
void IgnoreError(void* /*data*/, const char* /*message*/, int /*number*/) {}

// Boost's own lookup skips inlined calls, and reads the debug information again for each thread.
backtrace_state* DebugInformation() {
  static backtrace_state* const state =
      backtrace_create_state(nullptr, /*threaded=*/1, IgnoreError, nullptr);
  return state;
}

// The calls that were inlined at `address`, innermost first, and then the function that holds them.
// Names are as the compiler wrote them: mangled, or bare for one that is local to its file.
Frames LookUp(uintptr_t address) {
  Frames frames;
  const auto add_frame = [](void* data, uintptr_t, const char* file, int line, const char* name) {
    static_cast<Frames*>(data)->push_back(
        {.file = std::string(absl::NullSafeStringView(file)),
         .line = line,
         .function = std::string(absl::NullSafeStringView(name))});
    return 0;
  };
  backtrace_pcinfo(DebugInformation(), address, add_frame, IgnoreError, &frames);
  if (frames.empty()) frames.emplace_back();
  const auto set_name = [](void* data, uintptr_t, const char* name, uintptr_t, uintptr_t) {
    if (name != nullptr) static_cast<Frame*>(data)->function = name;
  };
  backtrace_syminfo(DebugInformation(), address, set_name, IgnoreError, &frames.back());
  return frames;
}
#else
// Only the names of exported functions are known.
Frames LookUp(uintptr_t address) {
  Dl_info symbol{};
  dladdr(reinterpret_cast<void*>(address), &symbol);  // NOLINT(performance-no-int-to-ptr)
  return {{.function = std::string(absl::NullSafeStringView(symbol.dli_sname))}};
}
#endif

Frames Symbolize(const boost::stacktrace::frame& return_address) {
  // One byte back is still inside the call, whose line is wanted.
  Frames frames = LookUp(reinterpret_cast<uintptr_t>(return_address.address()) - 1);
  absl::flat_hash_set<std::string> framework_files;
  for (Frame& frame : std::views::reverse(frames)) {
    frame.native = true;
    frame.function = boost::core::demangle(frame.function.c_str());
    if (frame.function.empty() || IsInfrastructure(frame.function) ||
        absl::StartsWith(frame.file, "/usr/include/") || framework_files.contains(frame.file)) {
      frame.origin = Frame::Origin::kFramework;
      framework_files.insert(frame.file);
    } else if (frame.file.empty() || absl::StartsWith(frame.function, "__libc_start")) {
      frame.origin = Frame::Origin::kLibrary;
    }
    // Bazel compiles in a folder of this name.
    frame.file = std::string(absl::StripPrefix(frame.file, "/proc/self/cwd/"));
    if (frame.file.empty()) frame.file = frame.function;
  }
  return frames;
}

}  // namespace

StackId CaptureNativeStack() {
  boost::stacktrace::stacktrace trace;
  uint64_t hash = 0;
  for (const auto& frame : trace) hash = absl::HashOf(hash, frame.address());
  return InternStack(hash, [trace = std::move(trace)] {
    Frames frames;
    for (const auto& frame : trace) std::ranges::move(Symbolize(frame), std::back_inserter(frames));
    return frames;
  });
}

}  // namespace dryrun
