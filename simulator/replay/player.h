// Feeds a Recording's requests to a fresh allocator.
#pragma once

#include <optional>
#include <string>

#include "simulator/allocator/config.h"
#include "simulator/replay/recording.h"

namespace dryrun {

struct PlayOptions {
  AllocatorConfig config;
  Bytes capacity = 0;
  Bytes overhead = 0;
  bool reuses_addresses = false;
  // Starts from the recorded segments and takes the recorded base addresses, which makes sense only
  // under the recorded settings. Otherwise the blocks in use at the start are requested afresh.
  bool as_recorded = false;
  // No request fails, and every recorded release is repeated.
  bool unlimited = false;
};

struct Playback {
  struct Failure {
    uint32_t stack;
    Bytes requested;
    std::string message;
  };

  Bytes peak_allocated = 0;
  Bytes peak_reserved = 0;
  int64_t retries = 0;
  // The first request that failed. The peaks are then those on the smallest card where none does.
  std::optional<Failure> failure;

  // Agreement with the recording; meaningful only as_recorded.
  int64_t requests = 0;
  int64_t matching_addresses = 0;
  int64_t segment_events = 0;
  int64_t matching_segment_events = 0;
  std::string first_divergence;
};

Playback Play(const Recording& recording, const PlayOptions& options);

// What an event adds to reserved memory.
Bytes ReservedChange(const TraceEvent& event);

}  // namespace dryrun
