// Serving and freeing requests.
#include "simulator/allocator/caching_allocator.h"

#include <algorithm>

namespace dryrun {
namespace {

using State = Block::State;

// With lazy reclaim, events are polled only on a miss or past this many.
constexpr int64_t kLazyEventBacklog = 512;

// A free block at the edge of mapped memory could grow, so interior holes are used first.
Bytes SizeIfGrown(const Block& block) {
  const bool can_grow = block.next != nullptr && block.next->state == State::kUnmapped;
  return block.size + (can_grow ? block.next->size : 0);
}

}  // namespace

CachingAllocator::CachingAllocator(const AllocatorConfig& config, Driver& driver,
                                   Timeline& timeline)
    : driver_(driver), timeline_(timeline) {
  Configure(config);
}

void CachingAllocator::Configure(const AllocatorConfig& config) {
  config_ = config;
  stats_.max_split_size = config.max_split_size == kUnlimited ? -1 : config.max_split_size;
}

std::optional<Bytes> CachingAllocator::Limit() const {
  if (config_.memory_fraction >= 1 || driver_.overcommitted() || driver_.elastic()) {
    return std::nullopt;
  }
  return static_cast<Bytes>(config_.memory_fraction * static_cast<double>(driver_.capacity()));
}

Block* CachingAllocator::Allocate(const AllocationRequest& request) {
  current_stack_ = request.stack;
  if (!config_.lazy_reclaim || pending_events_ > kLazyEventBacklog) PollEvents();
  const Bytes size = config_.BlockSize(request.size);
  Pool& pool = GetPool(request.pool, request.stream, size <= kLargestSmallBlock);
  Block* block = TakeCached(pool, size);
  if (block == nullptr) block = TakeAfterMiss(pool, size);
  if (block == nullptr) {
    ++stats_.num_ooms;
    Emit(AllocatorAction::kOutOfMemory, driver_.available(), size, request.stream);
    return nullptr;
  }
  if (block->expandable()) block = Align(block, size);
  return Activate(block, ShouldSplit(*block, size) ? size : block->size, request.size);
}

Pool& CachingAllocator::GetPool(PoolId owner, StreamId stream, bool small) {
  Pool*& pool = recent_pools_[small ? 1 : 0];
  if (pool == nullptr || pool->owner != owner || pool->stream != stream) {
    pool = &pools_.try_emplace({owner, stream, small}, Pool{owner, stream, small}).first->second;
  }
  return *pool;
}

Block* CachingAllocator::TakeCached(Pool& pool, Bytes size) {
  if (!pool.small && pool.owner == PoolId::kDefault) ++large_pool_searches_;
  auto best = pool.free.lower_bound({size, 0, nullptr});
  if (!config_.expandable_segments) {
    while (best != pool.free.end() && best->block->expandable()) ++best;
  }
  if (best == pool.free.end()) return nullptr;
  while (best->block->expandable()) {
    const auto next = std::next(best);
    if (next == pool.free.end() || SizeIfGrown(*next->block) >= SizeIfGrown(*best->block)) break;
    best = next;
  }
  const bool too_big = size < config_.max_split_size
                           ? best->size >= config_.max_split_size
                           : best->size >= size + config_.max_non_split_rounding;
  if (too_big) return nullptr;
  Block* block = best->block;
  pool.free.erase(best);
  return block;
}

Block* CachingAllocator::TakeAfterMiss(Pool& pool, Bytes size) {
  if (config_.lazy_reclaim) {
    PollEvents();
    if (Block* block = TakeCached(pool, size)) return block;
  }
  CollectGarbage();
  if (Block* block = TakeFromDriver(pool, size)) return block;
  const Bytes reserved_after = stats_.reserved_bytes.all.current + config_.SegmentSize(size);
  if (config_.reject_early && !Limit() && reserved_after > driver_.capacity() &&
      !driver_.elastic()) {
    ++stats_.num_oom_rejections;
    return nullptr;
  }
  if (Block* block = BorrowFromPrivatePool(pool, size)) return block;
  if (ReleaseOversizeBlocks(pool, size)) {
    if (Block* block = TakeFromDriver(pool, size)) return block;
  }
  if (!capturing_) {
    EmptyCache();
    ++stats_.num_alloc_retries;
    if (Block* block = TakeFromDriver(pool, size)) return block;
  }
  return driver_.elastic() ? driver_.Stretch([&] { return TakeFromDriver(pool, size); }) : nullptr;
}

Block* CachingAllocator::TakeFromDriver(Pool& pool, Bytes size) {
  const Bytes segment_size = config_.SegmentSize(size);
  if (stats_.reserved_bytes.all.current + segment_size > Limit().value_or(kUnlimited)) {
    return nullptr;
  }
  if (config_.expandable_segments) return Grow(pool, size);
  if (!driver_.Acquire(segment_size)) return nullptr;
  return NewSegment(pool, driver_.TakeAddresses(segment_size), segment_size);
}

Block* CachingAllocator::NewSegment(Pool& pool, Address address, Bytes size) {
  Block* block = NewBlock();
  block->address = address;
  block->size = size;
  block->pool = &pool;
  stats_.segment.Add(pool.small, 1);
  stats_.reserved_bytes.Add(pool.small, size);
  if (size >= config_.max_split_size) stats_.oversize_segments.Add(1);
  ++stats_.num_device_alloc;
  Emit(AllocatorAction::kSegmentAlloc, address, size, pool.stream);
  return block;
}

Block* CachingAllocator::BorrowFromPrivatePool(const Pool& pool, Bytes size) {
  if (pool.owner != PoolId::kDefault) return nullptr;
  for (const auto& [id, lender] : private_pools_) {
    if (!lender.options.use_on_oom) continue;
    if (Block* block = TakeCached(GetPool(id, pool.stream, pool.small), size)) return block;
  }
  return nullptr;
}

bool CachingAllocator::ShouldSplit(const Block& block, Bytes size) const {
  if (const auto owner = private_pools_.find(block.pool->owner);
      owner != private_pools_.end() && owner->second.options.no_split) {
    return false;
  }
  const Bytes rest = block.size - size;
  if (block.pool->small || config_.expandable_segments) return rest >= kMinBlock;
  return size < config_.max_split_size && rest > kLargestSmallBlock;
}

// Hands out the first `size` bytes of a block that is in no free set.
Block* CachingAllocator::Activate(Block* block, Bytes size, Bytes requested) {
  const bool small = block->pool->small;
  const bool was_split = block->split();
  const Bytes rest = block->size - size;
  if (rest > 0) Enlist(SplitOffTail(block, size));
  if (!block->expandable()) {
    stats_.inactive_split.Add(small, (rest > 0 ? 1 : 0) - (was_split ? 1 : 0));
    stats_.inactive_split_bytes.Add(small, was_split ? -size : rest);
  }
  block->state = State::kAllocated;
  block->requested = requested;
  block->stack = current_stack_;
  stats_.allocation.Add(small, 1);
  stats_.allocated_bytes.Add(small, size);
  stats_.active.Add(small, 1);
  stats_.active_bytes.Add(small, size);
  stats_.requested_bytes.Add(small, requested);
  if (size >= config_.max_split_size) stats_.oversize_allocations.Add(1);
  Emit(AllocatorAction::kAlloc, block->address, requested, block->pool->stream);
  return block;
}

void CachingAllocator::Free(Block* block) {
  Retire(block);
  if (block->other_streams.empty()) {
    Reclaim(block);
    return;
  }
  ++deferred_frees_;
  if (capturing_) {
    freed_during_capture_.push_back(block);
  } else {
    RecordEvents(block);
  }
}

void CachingAllocator::Retire(Block* block) {
  current_stack_ = block->stack;
  block->state = State::kAwaitingStreams;
  stats_.allocation.Add(block->pool->small, -1);
  stats_.allocated_bytes.Add(block->pool->small, -block->size);
  if (block->size >= config_.max_split_size) stats_.oversize_allocations.Add(-1);
  Emit(AllocatorAction::kFreeRequested, block->address, block->requested, block->pool->stream);
}

void CachingAllocator::Reclaim(Block* block) {
  const bool small = block->pool->small;
  Emit(AllocatorAction::kFreeCompleted, block->address, block->requested, block->pool->stream);
  stats_.active.Add(small, -1);
  stats_.active_bytes.Add(small, -block->size);
  stats_.requested_bytes.Add(small, -block->requested);
  const Bytes own_size = block->size;
  int64_t free_neighbours = 0;
  for (const Block* neighbour : {block->previous, block->next}) {
    if (neighbour != nullptr && neighbour->state == State::kFree) ++free_neighbours;
  }
  block->state = State::kFree;
  block = MergeWithNeighbours(block);
  Enlist(block);
  if (!block->expandable()) {
    stats_.inactive_split.Add(small, (block->split() ? 1 : 0) - free_neighbours);
    stats_.inactive_split_bytes.Add(small, block->split() ? own_size : own_size - block->size);
  }
}

void CachingAllocator::RecordStream(Block* block, StreamId stream) const {
  if (stream == block->pool->stream && !config_.records_own_stream) return;
  if (std::ranges::count(block->other_streams, stream) == 0) block->other_streams.push_back(stream);
}

void CachingAllocator::RecordEvents(Block* block) {
  for (const StreamId stream : block->other_streams) {
    events_[stream].push_back({timeline_.Record(stream), block});
    ++block->pending_events;
    ++pending_events_;
  }
  block->other_streams.clear();
}

void CachingAllocator::PollEvents() {
  if (capturing_) return;
  for (Block* block : freed_during_capture_) RecordEvents(block);
  freed_during_capture_.clear();
  if (pending_events_ == 0) return;
  for (auto& [stream, queue] : events_) {
    for (; !queue.empty() && timeline_.Completed(queue.front().completes_at); queue.pop_front()) {
      --pending_events_;
      if (--queue.front().block->pending_events == 0) Reclaim(queue.front().block);
    }
  }
}

void CachingAllocator::RetainPool(PoolId pool, PoolOptions options) {
  ++private_pools_.try_emplace(pool, PrivatePool{.options = options}).first->second.references;
}

void CachingAllocator::ReleasePool(PoolId pool) {
  const auto found = private_pools_.find(pool);
  if (found == private_pools_.end() || --found->second.references > 0) return;
  private_pools_.erase(found);
  if (hooks_.on_pool_release) hooks_.on_pool_release(pool);
}

Block* CachingAllocator::NewBlock() {
  if (spare_blocks_.empty()) return &blocks_.emplace_back();
  Block* block = spare_blocks_.back();
  spare_blocks_.pop_back();
  return block;
}

void CachingAllocator::DeleteBlock(Block* block) {
  *block = Block{};
  spare_blocks_.push_back(block);
}

// Neither part is in a free or unmapped set afterwards; `block` must be in none before.
Block* CachingAllocator::SplitOffTail(Block* block, Bytes head_size) {
  Block* tail = NewBlock();
  tail->address = block->address + head_size;
  tail->size = block->size - head_size;
  tail->pool = block->pool;
  tail->page_origin = block->page_origin;
  tail->page_size = block->page_size;
  tail->state = block->state;
  tail->previous = block;
  tail->next = block->next;
  if (block->next != nullptr) block->next->previous = tail;
  block->next = tail;
  block->size = head_size;
  return tail;
}

// Joins an unlisted block with listed neighbours in the same state. The result is unlisted.
Block* CachingAllocator::MergeWithNeighbours(Block* block) {
  const auto absorb_next = [this](Block* head) {
    Block* tail = head->next;
    head->size += tail->size;
    head->next = tail->next;
    if (tail->next != nullptr) tail->next->previous = head;
    DeleteBlock(tail);
  };
  if (block->next != nullptr && block->next->state == block->state) {
    Delist(block->next);
    absorb_next(block);
  }
  if (block->previous != nullptr && block->previous->state == block->state) {
    block = block->previous;
    Delist(block);
    absorb_next(block);
  }
  return block;
}

void CachingAllocator::Enlist(Block* block) {
  if (block->state == State::kUnmapped) {
    block->pool->unmapped.emplace(block->address, block);
  } else {
    block->cached_at = large_pool_searches_;
    block->pool->free.insert({block->size, block->address, block});
  }
}

// An address may not name one block. A replay gives new segments their recorded addresses, even
// where it has diverged from the recording and still holds a segment there.
void CachingAllocator::Delist(Block* block) {
  Pool& pool = *block->pool;
  if (block->state == State::kUnmapped) {
    const auto listed = pool.unmapped.find(block->address);
    if (listed != pool.unmapped.end() && listed->second == block) pool.unmapped.erase(listed);
    return;
  }
  auto listed = pool.free.lower_bound({block->size, block->address, block});
  while (listed->block != block) ++listed;
  pool.free.erase(listed);
}

void CachingAllocator::Emit(AllocatorAction action, Address address, Bytes size,
                            StreamId stream) const {
  if (hooks_.on_event) hooks_.on_event({action, address, size, stream, current_stack_});
}

}  // namespace dryrun
