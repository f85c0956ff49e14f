// Kernels, steps and memory on the estimated clock, streamed to a file in the Trace Event format
// that Perfetto opens. Not thread-safe.
#pragma once

#include <cstdint>
#include <fstream>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "tracing/bytes.h"
#include "tracing/call_sites.h"

namespace dryrun {

class KernelTrace {
 public:
  // About 100 MB, which Perfetto opens with ease.
  static constexpr int64_t kMostKernels = 300'000;

  struct Span {
    int device = 0;
    // In seconds.
    double start = 0;
    double end = 0;
  };

  static absl::StatusOr<std::unique_ptr<KernelTrace>> Create(const std::string& path);

  void AddKernel(const Span& span, int64_t stream, absl::string_view name, absl::string_view inputs,
                 const Site& site);
  void AddMemory(const Span& span, Bytes allocated, Bytes reserved);
  void AddStep(const Span& span, int64_t step);
  // For other ranks. What overlaps an earlier wait is left out.
  void AddWait(Span span);

  // Later events are dropped.
  bool full() const { return kernels_ >= kMostKernels; }

  // Also reports any earlier write that failed.
  absl::Status Close();

 private:
  explicit KernelTrace(const std::string& path) : path_(path), file_(path) {}

  void AddSlice(const Span& span, int64_t track, absl::string_view name, absl::string_view args);
  void Write(absl::string_view event);
  void Flush();

  const std::string path_;
  std::ofstream file_;
  // Not the stream's own buffer, which a forked child would write a second time.
  std::string unwritten_;
  absl::flat_hash_set<std::pair<int, int64_t>> named_tracks_;
  int64_t kernels_ = 0;
  double waited_until_ = 0;
  bool empty_ = true;
};

}  // namespace dryrun
