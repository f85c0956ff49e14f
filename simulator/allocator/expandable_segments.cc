// Segments that reserve addresses for more than the whole card and map pages on demand.
#include <algorithm>

#include "simulator/allocator/caching_allocator.h"

namespace dryrun {

using State = Block::State;

Block* CachingAllocator::NewExpandableSegment(Pool& pool, Bytes at_least) {
  Block* block = NewBlock();
  block->pool = &pool;
  block->state = State::kUnmapped;
  block->page_size = config_.PageSize(pool.small);
  const Bytes capacity = driver_.capacity();
  const Bytes reserve = std::min(config_.SegmentReserve(capacity), capacity + capacity / 8);
  block->size = RoundUp(std::max(reserve, at_least), block->page_size);
  block->address = block->page_origin = driver_.TakeAddresses(block->size);
  Enlist(block);
  return block;
}

// The start of the lowest stretch of free and unmapped blocks that has a gap and holds `size`.
Block* CachingAllocator::FindRoomToGrow(Pool& pool, Bytes size) {
  const auto usable = [](const Block* block) {
    return block != nullptr && (block->state == State::kFree || block->state == State::kUnmapped);
  };
  for (const auto& [address, gap] : pool.unmapped) {
    Block* start = usable(gap->previous) ? gap->previous : gap;
    Bytes room = 0;
    for (const Block* block = start; usable(block) && room < size; block = block->next) {
      room += block->size;
    }
    if (room >= size) return start;
  }
  return NewExpandableSegment(pool, size);
}

Block* CachingAllocator::Grow(Pool& pool, Bytes size) {
  if (size > config_.SegmentReserve(driver_.capacity()) && !driver_.elastic()) return nullptr;
  Block* block = FindRoomToGrow(pool, size);
  if (block->state == State::kUnmapped) block = Map(block, size);
  while (block != nullptr && block->size < size) block = Map(block->next, size - block->size);
  if (block != nullptr) Delist(block);
  return block;
}

// Maps up to `size` bytes at the start of `unmapped`. Returns the free block that they join, or
// null if the driver has no room.
Block* CachingAllocator::Map(Block* unmapped, Bytes size) {
  const Bytes mapped = std::min(RoundUp(size, unmapped->page_size), unmapped->size);
  if (!driver_.Acquire(mapped)) return nullptr;
  stats_.reserved_bytes.Add(unmapped->pool->small, mapped);
  ++stats_.num_device_alloc;
  Emit(AllocatorAction::kSegmentMap, unmapped->address, mapped, unmapped->pool->stream);
  Delist(unmapped);
  if (mapped < unmapped->size) Enlist(SplitOffTail(unmapped, mapped));
  unmapped->state = State::kFree;
  Block* block = MergeWithNeighbours(unmapped);
  Enlist(block);
  return block;
}

// Gives back every whole page inside a free block.
void CachingAllocator::Unmap(Block* block) {
  const Address start =
      block->page_origin + RoundUp(block->address - block->page_origin, block->page_size);
  const Address end = block->end() - (block->end() - block->page_origin) % block->page_size;
  if (start >= end) return;
  Delist(block);
  if (start > block->address) {
    Block* head = std::exchange(block, SplitOffTail(block, start - block->address));
    Enlist(head);
  }
  if (end < block->end()) Enlist(SplitOffTail(block, end - start));
  driver_.Release(block->size);
  stats_.reserved_bytes.Add(block->pool->small, -block->size);
  ++stats_.num_device_free;
  Emit(AllocatorAction::kSegmentUnmap, start, block->size, block->pool->stream);
  block->state = State::kUnmapped;
  block = MergeWithNeighbours(block);
  if (block->split()) {
    Enlist(block);
  } else {
    driver_.ReturnAddresses(block->address, block->size);
    DeleteBlock(block);
  }
}

// Leaves a gap in front of a large block, if the block has room for one.
Block* CachingAllocator::Align(Block* block, Bytes size) {
  if (size < kSegmentUnit || config_.expandable_alignment == 0) return block;
  const Bytes gap = RoundUp(block->address, config_.expandable_alignment) - block->address;
  if (gap == 0 || gap + size > block->size) return block;
  Block* aligned = SplitOffTail(block, gap);
  Enlist(block);
  return aligned;
}

}  // namespace dryrun
