// MindSpore's dynamic memory pool. It hands out addresses and owns no memory. Not thread-safe.
//
// Each stream has a common and a persistent arena, whose segments are cut by best fit. Without VMM
// a segment is memory from the Driver, a gigabyte or more at a time. With VMM it is a range of
// addresses as long as the budget, and pages are mapped under it on demand; when none is left, the
// pages under all idle blocks are unmapped and used again.
//
// Invariants:
//  - The blocks of a segment tile it, and no two neighbours are both free or both unmapped.
//  - A page is mapped exactly when it does not lie wholly inside an unmapped block.
//  - reserved bytes are all segments without VMM, and the mapped and spare pages with it.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/status/statusor.h"
#include "simulator/allocator/caching_allocator.h"

namespace dryrun {

class Profile;

struct DynamicPoolConfig {
  // The arguments of mindspore.runtime.set_memory.
  struct Sizes {
    Bytes initial = 2 * kGiB;
    Bytes increase = kGiB;
    std::optional<Bytes> most;
  };

  // The card's defaults under `settings`, which is spelled as MS_ALLOC_CONF.
  static absl::StatusOr<DynamicPoolConfig> Parse(const Profile& profile,
                                                 absl::string_view settings);

  // The most that the pool may hold of a card with `free` bytes.
  absl::StatusOr<Bytes> Budget(Bytes free) const;

  bool vmm = true;
  Bytes page_size = 2 * kMiB;
  // Common requests of up to 1 MiB get an arena of their own.
  bool small_pool = false;
  Sizes sizes;
};

class DynamicPool {
 public:
  // Added to every request.
  static constexpr Bytes kRequestPad = 32;

  struct Segment {
    Bytes size = 0;
    StreamId stream = StreamId::kDefault;
    bool persistent = false;
    // Where the highest block ever used ends, from the segment's start.
    Bytes span = 0;
    const Block* head = nullptr;
  };

  // The pool's budget is what `driver` has available now. `driver` and `hooks` must outlive it.
  DynamicPool(const DynamicPoolConfig& config, Driver& driver,
              const CachingAllocator::Hooks& hooks);
  DynamicPool(const DynamicPool&) = delete;
  DynamicPool& operator=(const DynamicPool&) = delete;

  // Null when out of memory. Requires 0 < size < CachingAllocator::kImpossibleRequest.
  [[nodiscard]] Block* Allocate(const AllocationRequest& request, bool persistent);
  void Free(Block* block);
  bool Owns(const Block& block) const;
  // Returns how much went back to the driver.
  Bytes EmptyCache();

  const DynamicPoolConfig& config() const { return config_; }
  Bytes budget() const { return budget_; }
  const absl::btree_map<Address, Segment>& segments() const { return segments_; }
  const Stat& allocated() const { return allocated_; }
  const Stat& reserved() const { return reserved_; }
  // As MindSpore's counters, which start again from nothing.
  void ResetPeakAllocated() { allocated_.peak = 0; }
  void ResetPeakReserved() { reserved_.peak = 0; }
  Bytes idle_bytes() const;
  Bytes unmapped_bytes() const;
  // MindSpore's "actual peak": the most pages held with VMM, else the used spans of all segments.
  Bytes peak_with_fragments() const { return peak_with_fragments_; }

  std::string OutOfMemoryText(Bytes request) const;

  // Walks every block: for tests.
  absl::Status CheckInvariants() const;

 private:
  struct Arena : Pool {
    bool persistent = false;
    int segment_count = 0;
    absl::btree_set<FreeBlock> unmapped_by_size;
    // In place of Pool::free, which cannot be walked backwards.
    absl::btree_set<FreeBlock> idle;
  };

  Arena& GetArena(StreamId stream, bool persistent, Bytes size);
  Block* Search(StreamId stream, bool persistent, Bytes size);
  Block* Take(Arena& arena, Bytes size);
  Block* ExtendIdleBlock(Arena& arena, Bytes size);
  Block* TakeNewSegment(Arena& arena, Bytes size);
  Block* AddSegment(Arena& arena, Bytes at_least);
  Bytes SegmentSize(bool persistent, Bytes at_least) const;
  Block* Carve(Block* block, Bytes size);
  bool MapHead(const Block& unmapped, Bytes size);
  void UnmapIdleBlocks();
  void ReleaseIdleSegments();
  Block* NewBlock(const Block& like);
  Block* Merge(Block* block);
  void AbsorbNext(Block* block);
  static absl::btree_set<FreeBlock>& ListOf(const Block& block);
  static void Enlist(Block* block);
  static void Delist(const Block* block);
  void Emit(AllocatorAction action, const Block& block, Bytes size,
            std::optional<Address> from = {}) const;

  const DynamicPoolConfig config_;
  Driver& driver_;
  const CachingAllocator::Hooks& hooks_;
  const Bytes budget_;
  // By stream, persistence and smallness.
  std::map<std::tuple<StreamId, bool, bool>, Arena> arenas_;
  absl::btree_map<Address, Segment> segments_;
  Stat allocated_;
  Stat reserved_;
  // Pages that were unmapped and are kept for the next mapping.
  Bytes spare_page_bytes_ = 0;
  Bytes spans_ = 0;
  Bytes peak_with_fragments_ = 0;
  // Set only once all else has failed, so that a run past its budget shows the least it needs.
  bool may_overcommit_ = false;
  std::deque<Block> blocks_;
  std::vector<Block*> spare_blocks_;
};

}  // namespace dryrun
