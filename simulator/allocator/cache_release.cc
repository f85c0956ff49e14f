// The ways in which cached memory goes back to the driver.
#include <algorithm>
#include <numeric>

#include "simulator/allocator/caching_allocator.h"

namespace dryrun {

void CachingAllocator::EmptyCache() {
  if (capturing_) return;
  timeline_.Synchronize();
  if (hooks_.on_empty_cache) hooks_.on_empty_cache();
  ++stats_.num_sync_all_streams;
  PollEvents();
  for (Pool* pool : PoolsInReleaseOrder()) {
    if (!private_pools_.contains(pool->owner)) ReleaseFreeBlocks(*pool);
  }
}

std::vector<Pool*> CachingAllocator::PoolsInReleaseOrder() {
  std::vector<Pool*> pools;
  for (auto& [key, pool] : pools_) pools.push_back(&pool);
  std::ranges::sort(pools, {}, [](const Pool* pool) {
    return std::tuple(pool->owner, pool->small, pool->stream);
  });
  return pools;
}

void CachingAllocator::ReleaseFreeBlocks(Pool& pool) {
  for (const FreeBlock& entry : std::vector(pool.free.begin(), pool.free.end())) {
    if (entry.block->expandable()) {
      Unmap(entry.block);
    } else if (!entry.block->split()) {
      ReleaseSegment(entry.block);
    }
  }
}

void CachingAllocator::ReleaseSegment(Block* block) {
  driver_.Release(block->size);
  driver_.ReturnAddresses(block->address, block->size);
  stats_.segment.Add(block->pool->small, -1);
  stats_.reserved_bytes.Add(block->pool->small, -block->size);
  if (block->size >= config_.max_split_size) stats_.oversize_segments.Add(-1);
  ++stats_.num_device_free;
  Emit(AllocatorAction::kSegmentFree, block->address, block->size, block->pool->stream);
  Delist(block);
  DeleteBlock(block);
}

// Releases the smallest oversize block that would make room, or else the largest ones until they
// add up. Returns whether they did.
bool CachingAllocator::ReleaseOversizeBlocks(Pool& pool, Bytes size) {
  if (config_.max_split_size == kUnlimited) return false;
  const Bytes needed = std::max(size, config_.max_split_size);
  std::vector<Block*> oversize;
  for (const FreeBlock& entry : pool.free) {
    if (entry.size < config_.max_split_size || entry.block->split()) continue;
    if (entry.size >= needed) {
      oversize = {entry.block};
      break;
    }
    oversize.push_back(entry.block);
  }
  Bytes released = 0;
  for (; released < needed && !oversize.empty(); oversize.pop_back()) {
    released += oversize.back()->size;
    ReleaseSegment(oversize.back());
  }
  return released >= needed;
}

// Above the threshold, releases whole free segments of at least the mean age, in passes.
void CachingAllocator::CollectGarbage() {
  const std::optional<Bytes> limit = Limit();
  if (!limit || config_.garbage_collection_threshold == 0) return;
  const auto threshold =
      static_cast<Bytes>(config_.garbage_collection_threshold * static_cast<double>(*limit));
  if (stats_.reserved_bytes.all.current <= threshold) return;
  std::vector<Block*> candidates;
  for (const Pool* pool : PoolsInReleaseOrder()) {
    if (pool->small || pool->owner != PoolId::kDefault) continue;
    for (const FreeBlock& entry : pool->free) {
      if (!entry.block->split() && !entry.block->expandable()) candidates.push_back(entry.block);
    }
  }
  const auto age = [this](const Block* block) { return large_pool_searches_ - block->cached_at; };
  while (!candidates.empty() && stats_.reserved_bytes.all.current > threshold) {
    const int64_t count = std::ssize(candidates);
    const int64_t total_age =
        std::transform_reduce(candidates.begin(), candidates.end(), int64_t{0}, std::plus(), age);
    std::vector<Block*> younger;
    for (Block* block : candidates) {
      if (age(block) * count >= total_age) {
        ReleaseSegment(block);
      } else {
        younger.push_back(block);
      }
    }
    candidates = std::move(younger);
  }
}

}  // namespace dryrun
