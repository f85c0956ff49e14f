// The caching allocator of torch_npu and of PyTorch's CUDA backend, which differ only in their
// AllocatorConfig. It hands out addresses and owns no memory. Not thread-safe.
//
// Segments come from the Driver and are cut into blocks. A request takes the best-fitting free
// block of its pool, or else a new segment. When the driver refuses, the allocator gives back what
// it has cached and tries once more.
//
// Invariants:
//  - The blocks of a segment tile it, and no two neighbours are both free or both unmapped.
//  - A block is in its pool's free set exactly when it is free.
//  - reserved_bytes is the size of all mapped blocks, and allocated_bytes that of allocated ones.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "simulator/allocator/block.h"
#include "simulator/allocator/config.h"
#include "simulator/allocator/driver.h"
#include "simulator/allocator/stats.h"
#include "simulator/timeline.h"

namespace dryrun {

class Snapshot;
class SnapshotSegment;

// Numbered as TraceEvent::Action.
enum class AllocatorAction : uint8_t {
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kSegmentAlloc,
  kSegmentFree,
  kSegmentMap,
  kSegmentUnmap,
  kOutOfMemory,
};

struct AllocatorEvent {
  AllocatorAction action;
  Address address;
  Bytes size;
  StreamId stream;
  StackId stack;
};

struct AllocationRequest {
  Bytes size = 0;
  StreamId stream = StreamId::kDefault;
  PoolId pool = PoolId::kDefault;
  StackId stack = StackId::kUnknown;
};

struct PoolOptions {
  // Ordinary requests may borrow its free blocks rather than fail.
  bool use_on_oom = false;
  bool no_split = false;
};

// Appends the segment whose first block is `head`.
void AddSegmentTo(Snapshot& snapshot, const Block* head, int device);

class CachingAllocator {
 public:
  // The card refuses a request of this size without trying.
  static constexpr Bytes kImpossibleRequest = Bytes{1} << 60;

  struct Hooks {
    std::function<void(const AllocatorEvent&)> on_event;
    // Called before the cache is emptied, so that others can give memory back too.
    std::function<void()> on_empty_cache;
    // Called when a private pool loses its last reference.
    std::function<void(PoolId)> on_pool_release;
  };

  // `driver` and `timeline` must outlive the allocator.
  CachingAllocator(const AllocatorConfig& config, Driver& driver, Timeline& timeline);
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;

  // Null when out of memory. Requires 0 < size < kImpossibleRequest.
  [[nodiscard]] Block* Allocate(const AllocationRequest& request);
  void Free(Block* block);
  // Once freed, `block` is not reused until `stream` has finished the work queued by then.
  void RecordStream(Block* block, StreamId stream) const;
  void EmptyCache();

  // Private pools are reference-counted. EmptyCache returns one's memory only after its last
  // release.
  void RetainPool(PoolId pool, PoolOptions options = {});
  void ReleasePool(PoolId pool);
  // While a graph is captured no event is polled and the cache is never emptied.
  void SetCapturing(bool capturing) { capturing_ = capturing; }

  // Applies to later requests.
  void Configure(const AllocatorConfig& config);
  void SetMemoryFraction(double fraction) { config_.memory_fraction = fraction; }
  // What the memory fraction allows, if one is set.
  std::optional<Bytes> Limit() const;

  // The card's own words for a request that just failed.
  std::string OutOfMemoryText(Bytes request, int device) const;

  const AllocatorConfig& config() const { return config_; }
  AllocatorStats& stats() { return stats_; }
  const AllocatorStats& stats() const { return stats_; }
  Hooks& hooks() { return hooks_; }
  // Frees that had to wait for another stream.
  int64_t deferred_frees() const { return deferred_frees_; }

  // The two halves of Free, for a caller that knows when the streams finished.
  void Retire(Block* block);
  void Reclaim(Block* block);

  // Appends the segments in address order.
  void AddSegmentsTo(Snapshot& snapshot, int device) const;
  // Adopts a recorded segment, whose blocks must tile it, and returns those in use. Runs of an
  // expandable segment must come in address order; an empty one marks where the segment starts.
  std::vector<Block*> Restore(const SnapshotSegment& segment);

  // Walks every block: for tests.
  absl::Status CheckInvariants() const;

 private:
  struct PrivatePool {
    int references = 0;
    PoolOptions options;
  };
  struct PendingEvent {
    Seconds completes_at;
    Block* block;
  };

  // caching_allocator.cc
  Pool& GetPool(PoolId owner, StreamId stream, bool small);
  Block* TakeCached(Pool& pool, Bytes size);
  Block* TakeAfterMiss(Pool& pool, Bytes size);
  Block* TakeFromDriver(Pool& pool, Bytes size);
  Block* BorrowFromPrivatePool(const Pool& pool, Bytes size);
  bool ShouldSplit(const Block& block, Bytes size) const;
  Block* Activate(Block* block, Bytes size, Bytes requested);
  void RecordEvents(Block* block);
  void PollEvents();
  Block* NewBlock();
  Block* NewSegment(Pool& pool, Address address, Bytes size);
  void DeleteBlock(Block* block);
  Block* SplitOffTail(Block* block, Bytes head_size);
  Block* MergeWithNeighbours(Block* block);
  void Enlist(Block* block);
  static void Delist(Block* block);
  void Emit(AllocatorAction action, Address address, Bytes size, StreamId stream) const;

  // expandable_segments.cc
  Block* NewExpandableSegment(Pool& pool, Bytes at_least);
  Block* FindRoomToGrow(Pool& pool, Bytes size);
  Block* Grow(Pool& pool, Bytes size);
  Block* Map(Block* unmapped, Bytes size);
  void Unmap(Block* block);
  Block* Align(Block* block, Bytes size);

  // cache_release.cc
  void ReleaseSegment(Block* block);
  void ReleaseFreeBlocks(Pool& pool);
  bool ReleaseOversizeBlocks(Pool& pool, Bytes size);
  void CollectGarbage();
  std::vector<Pool*> PoolsInReleaseOrder();

  // allocator_state.cc
  Block* CarveMappedRun(Pool& pool, Address address, Bytes size);
  std::vector<const Block*> SegmentHeads() const;

  AllocatorConfig config_;
  Driver& driver_;
  Timeline& timeline_;
  Hooks hooks_;
  AllocatorStats stats_;
  absl::node_hash_map<std::tuple<PoolId, StreamId, bool>, Pool> pools_;
  // By size class: consecutive requests nearly always share a pool.
  std::array<Pool*, 2> recent_pools_{};
  absl::btree_map<PoolId, PrivatePool> private_pools_;
  absl::btree_map<StreamId, std::deque<PendingEvent>> events_;
  int64_t pending_events_ = 0;
  int64_t deferred_frees_ = 0;
  std::vector<Block*> freed_during_capture_;
  bool capturing_ = false;
  int64_t large_pool_searches_ = 0;
  StackId current_stack_ = StackId::kUnknown;
  std::deque<Block> blocks_;
  std::vector<Block*> spare_blocks_;
};

}  // namespace dryrun
