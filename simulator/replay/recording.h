// One card's part of a memory snapshot, wound back to where its history starts.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "simulator/allocator/config.h"
#include "tracing/trace.pb.h"

namespace dryrun {

struct Recording {
  int device = 0;
  // The state before the first event, in the order that CachingAllocator::Restore wants. Only the
  // blocks in use are listed, and those that the history frees have no size.
  std::vector<SnapshotSegment> segments;
  std::vector<TraceEvent> events;
  bool expandable = false;
};

// One Recording for each card that the snapshot mentions. Fails if it contradicts itself.
absl::StatusOr<std::vector<Recording>> Rewind(const Snapshot& snapshot);

// Completes a Recording's segment with the block sizes that `config` implies and the gaps between.
SnapshotSegment Tile(const SnapshotSegment& segment, const AllocatorConfig& config);

}  // namespace dryrun
