// Allocator history on disk, so that a run's host memory does not grow with its length.
#pragma once

#include <fstream>
#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "tracing/call_sites.h"
#include "tracing/trace.pb.h"

namespace dryrun {

inline constexpr int kTraceFormatVersion = 1;

// Not thread-safe.
class TraceWriter {
 public:
  static absl::StatusOr<std::unique_ptr<TraceWriter>> Create(const std::string& path);

  // A blank event to fill in. It is valid until the next call.
  TraceEvent& Add(StackId stack);

  // Also reports any earlier write that failed.
  absl::Status Flush();

  const std::string& path() const { return path_; }

 private:
  explicit TraceWriter(const std::string& path) : path_(path), file_(path, std::ios::binary) {}

  void WriteChunk();

  const std::string path_;
  std::ofstream file_;
  TraceChunk chunk_;
  absl::flat_hash_set<StackId> written_stacks_;
};

// Appends a trace file's events and stacks to `snapshot`.
absl::Status ReadTrace(const std::string& path, Snapshot& snapshot);

TraceStack ToTraceStack(StackId stack);

}  // namespace dryrun
