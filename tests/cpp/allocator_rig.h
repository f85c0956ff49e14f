// An allocator on a card of any size, with its events recorded.
#pragma once

#include <algorithm>
#include <vector>

#include "tests/cpp/support.h"

namespace dryrun {

inline constexpr const char* kNpu = "910b3";
// It adds no pad, so tests of the rules that both cards share use it for round figures.
inline constexpr const char* kCuda = "a100-80gb";
inline constexpr StreamId kSideStream{1};

inline absl::StatusOr<AllocatorConfig> ConfigOf(const char* card, absl::string_view settings) {
  return ParseAllocatorConfig(Card::Load(card)->profile(), settings);
}

struct Rig {
  explicit Rig(const char* card, absl::string_view settings = "", Bytes capacity = 64 * kGiB)
      : driver(capacity), allocator(ValueOrThrow(ConfigOf(card, settings)), driver, timeline) {
    allocator.hooks().on_event = [this](const AllocatorEvent& event) { events.push_back(event); };
  }
  ~Rig() { EXPECT_OK(allocator.CheckInvariants()); }

  Block* Take(Bytes size, StreamId stream = StreamId::kDefault, PoolId pool = PoolId::kDefault) {
    return allocator.Allocate({.size = size, .stream = stream, .pool = pool});
  }
  void Free(Block* block) { allocator.Free(block); }
  // Leaves one free segment of each size in the cache.
  void Cache(const std::vector<Bytes>& sizes) {
    std::vector<Block*> blocks(sizes.size());
    std::ranges::transform(sizes, blocks.begin(), [this](Bytes size) { return Take(size); });
    for (Block* block : blocks) Free(block);
  }

  const AllocatorStats& stats() const { return allocator.stats(); }
  Bytes allocated() const { return stats().allocated_bytes.all.current; }
  Bytes reserved() const { return stats().reserved_bytes.all.current; }
  std::vector<Bytes> MiBOf(AllocatorAction action) const {
    std::vector<Bytes> sizes;
    for (const AllocatorEvent& event : events) {
      if (event.action == action) sizes.push_back(event.size / kMiB);
    }
    return sizes;
  }

  Driver driver;
  Timeline timeline;
  CachingAllocator allocator;
  std::vector<AllocatorEvent> events;
};

}  // namespace dryrun
