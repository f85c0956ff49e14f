#include "tracing/kernel_trace.h"

#include <algorithm>
#include <cerrno>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace dryrun {
namespace {

// Perfetto takes thread 0 for the idle task, and a thread that has its process's number for the
// main one.
constexpr int kFirstProcess = 1'000'000;
constexpr int64_t kStepTrack = 1;
constexpr int64_t kWaitTrack = 2;
constexpr int64_t kFirstStreamTrack = 3;

std::string Quoted(absl::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    // Perfetto does not decode JSON's numbered escapes.
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return quoted + '"';
}

// In eighths, which binary floating point holds exactly, so that slices which touch never overlap.
double Microseconds(double seconds) { return std::round(seconds * 8e6) / 8; }

}  // namespace

absl::StatusOr<std::unique_ptr<KernelTrace>> KernelTrace::Create(const std::string& path) {
  std::unique_ptr<KernelTrace> trace(new KernelTrace(path));
  if (!trace->file_) return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path));
  trace->unwritten_ = R"({"traceEvents": [)";
  return trace;
}

void KernelTrace::AddKernel(const Span& span, int64_t stream, absl::string_view name,
                            absl::string_view inputs, const Site& site) {
  AddSlice(span, kFirstStreamTrack + stream, name,
           absl::StrFormat(R"("inputs":%s,"line":%s,"module":%s)", Quoted(inputs),
                           Quoted(LocationOf(site.stack)), Quoted(NameOf(site.scope))));
  ++kernels_;
}

void KernelTrace::AddMemory(const Span& span, Bytes allocated, Bytes reserved) {
  Write(absl::StrFormat(
      R"({"ph":"C","pid":%d,"ts":%.3f,"name":"bytes","args":{"allocated":%d,"reserved":%d}})",
      kFirstProcess + span.device, Microseconds(span.start), allocated, reserved));
}

void KernelTrace::AddStep(const Span& span, int64_t step) {
  AddSlice(span, kStepTrack, absl::StrCat("step ", step), "");
}

void KernelTrace::AddWait(Span span) {
  span.start = std::max(span.start, waited_until_);
  if (span.start >= span.end) return;
  waited_until_ = span.end;
  AddSlice(span, kWaitTrack, "waiting for other ranks", "");
}

void KernelTrace::AddSlice(const Span& span, int64_t track, absl::string_view name,
                           absl::string_view args) {
  const int process = kFirstProcess + span.device;
  const auto set_name = [&](const char* what, const std::string& text) {
    Write(absl::StrFormat(R"({"ph":"M","pid":%d,"tid":%d,"name":"%s_name","args":{"name":"%s"}})",
                          process, track, what, text));
  };
  if (named_tracks_.emplace(span.device, track).second) {
    set_name("process", absl::StrFormat("card %d (estimated)", span.device));
    set_name("thread", track == kStepTrack   ? "steps"
                       : track == kWaitTrack ? "waits"
                                             : absl::StrCat("stream ", track - kFirstStreamTrack));
  }
  const double start = Microseconds(span.start);
  Write(
      absl::StrFormat(R"({"ph":"X","pid":%d,"tid":%d,"ts":%.3f,"dur":%.3f,"name":%s,"args":{%s}})",
                      process, track, start, Microseconds(span.end) - start, Quoted(name), args));
}

void KernelTrace::Write(absl::string_view event) {
  if (full()) return;
  absl::StrAppend(&unwritten_, std::exchange(empty_, false) ? "\n" : ",\n", event);
  if (std::ssize(unwritten_) > kMiB) Flush();
}

void KernelTrace::Flush() {
  file_ << unwritten_ << std::flush;
  unwritten_.clear();
}

absl::Status KernelTrace::Close() {
  unwritten_ += "\n]}\n";
  Flush();
  return file_ ? absl::OkStatus() : absl::DataLossError(absl::StrCat("cannot write ", path_));
}

}  // namespace dryrun
