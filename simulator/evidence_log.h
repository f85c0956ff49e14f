// How far the workspaces of a run can be trusted, and which doubtful ones could move its peak.
// Not thread-safe.
#pragma once

#include <array>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "simulator/kernel.h"
#include "tracing/call_sites.h"

namespace dryrun {

class Report;

class EvidenceLog {
 public:
  // `allocated` is what the card holds once the kernel has its outputs.
  void Record(const Kernel& kernel, Bytes allocated, StackId stack);
  // `report` must have its ranks.
  void AddTo(Report& report) const;

 private:
  // The launch of one operator that would reach highest, were its workspace as large as its
  // tensors.
  struct Doubt {
    Bytes reach = -1;
    Bytes tensor_bytes = 0;
    StackId stack{};
    bool unknown = false;
    bool ever_unknown = false;
  };

  // By Evidence.
  std::array<int64_t, 4> launches_{};
  absl::flat_hash_map<std::string, Doubt> doubts_;
};

}  // namespace dryrun
