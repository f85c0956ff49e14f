// Describing, restoring and checking the allocator's state.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "simulator/allocator/caching_allocator.h"
#include "tracing/trace.pb.h"

namespace dryrun {
namespace {

using State = Block::State;

SnapshotBlock::State SnapshotState(State state) {
  if (state == State::kFree) return SnapshotBlock::INACTIVE;
  return state == State::kAllocated ? SnapshotBlock::ACTIVE_ALLOCATED
                                    : SnapshotBlock::ACTIVE_PENDING_FREE;
}

}  // namespace

std::vector<const Block*> CachingAllocator::SegmentHeads() const {
  std::vector<const Block*> heads;
  for (const Block& block : blocks_) {
    if (block.pool != nullptr && block.previous == nullptr) heads.push_back(&block);
  }
  std::ranges::sort(heads, {}, &Block::address);
  return heads;
}

void AddSegmentTo(Snapshot& snapshot, const Block* head, int device) {
  SnapshotSegment* segment = nullptr;
  for (const Block* block = head; block != nullptr; block = block->next) {
    if (block->state == State::kUnmapped) {
      segment = nullptr;
      continue;
    }
    if (segment == nullptr) {
      segment = snapshot.add_segments();
      segment->set_device(device);
      segment->set_address(block->address);
      segment->set_stream(static_cast<int64_t>(block->pool->stream));
      segment->set_pool(static_cast<int64_t>(block->pool->owner));
      segment->set_small(block->pool->small);
      segment->set_expandable(block->expandable());
    }
    segment->set_size(segment->size() + block->size);
    SnapshotBlock& entry = *segment->add_blocks();
    entry.set_address(block->address);
    entry.set_size(block->size);
    entry.set_state(SnapshotState(block->state));
    if (block->state == State::kFree) continue;
    entry.set_requested_size(block->requested);
    entry.set_stack(static_cast<uint32_t>(block->stack));
  }
}

void CachingAllocator::AddSegmentsTo(Snapshot& snapshot, int device) const {
  for (const Block* head : SegmentHeads()) AddSegmentTo(snapshot, head, device);
}

// Maps [address, address + size) in the pool's last expandable segment, or in a new one that starts
// there. The result is unlisted.
Block* CachingAllocator::CarveMappedRun(Pool& pool, Address address, Bytes size) {
  Block* block = pool.unmapped.empty() ? nullptr : pool.unmapped.rbegin()->second;
  if (block == nullptr || address < block->address || address + size > block->end()) {
    driver_.ScriptNextAddress(address);
    block = NewExpandableSegment(pool, size);
  }
  Delist(block);
  if (address > block->address) {
    Enlist(std::exchange(block, SplitOffTail(block, address - block->address)));
  }
  if (size < block->size) Enlist(SplitOffTail(block, size));
  block->state = State::kFree;
  stats_.reserved_bytes.Add(pool.small, size);
  return block;
}

std::vector<Block*> CachingAllocator::Restore(const SnapshotSegment& segment) {
  Pool& pool = GetPool(PoolId::kDefault, StreamId{segment.stream()}, segment.small());
  if (segment.size() == 0) {
    driver_.ScriptNextAddress(segment.address());
    NewExpandableSegment(pool, 0);
    return {};
  }
  driver_.Occupy(segment.size());
  Block* rest = segment.expandable() ? CarveMappedRun(pool, segment.address(), segment.size())
                                     : NewSegment(pool, segment.address(), segment.size());
  // Everything is handed out first, so that the counters follow the ordinary paths.
  std::vector<Block*> in_use;
  std::vector<Block*> unused;
  const Stat allocated_before = stats_.allocated_bytes.all;
  for (const SnapshotBlock& entry : segment.blocks()) {
    Block* block = Activate(rest, entry.size(), entry.requested_size());
    (entry.state() == SnapshotBlock::INACTIVE ? unused : in_use).push_back(block);
    if (block->end() < segment.address() + segment.size()) Delist(rest = block->next);
  }
  for (Block* block : unused) Free(block);
  stats_.allocated_bytes.all.peak =
      std::max(allocated_before.peak, stats_.allocated_bytes.all.current);
  return in_use;
}

std::string CachingAllocator::OutOfMemoryText(Bytes request, int device) const {
  const Bytes allocated = stats_.allocated_bytes.all.current;
  const Bytes reserved = stats_.reserved_bytes.all.current;
  const std::optional<Bytes> limit = Limit();
  std::string text = config_.out_of_memory_text;
  if (const Bytes reserve = config_.SegmentReserve(driver_.capacity());
      config_.expandable_segments && config_.BlockSize(request) > reserve) {
    absl::StrAppend(&text, " A block must fit in one segment, which expandable_segments_reserve ",
                    "limits to ", FormatBytes(reserve), ". Raise that setting, or remove it.");
  }
  return absl::StrReplaceAll(
      text, {{"{segment}", FormatBytes(config_.SegmentSize(config_.BlockSize(request)))},
             {"{device}", absl::StrCat(device)},
             {"{total}", FormatBytes(driver_.capacity())},
             {"{allocated}", FormatBytes(allocated)},
             {"{active}", FormatBytes(stats_.active_bytes.all.current)},
             {"{free}", FormatBytes(driver_.available())},
             {"{allowed}", limit ? FormatBytes(*limit) + " allowed; " : ""},
             {"{reserved}", FormatBytes(reserved)},
             {"{cached}", FormatBytes(reserved - allocated)}});
}

absl::Status CachingAllocator::CheckInvariants() const {
  const auto broken = [](const auto&... what) {
    return absl::InternalError(absl::StrCat(what...));
  };
  Bytes reserved = 0;
  Bytes allocated = 0;
  Bytes active = 0;
  Bytes inactive_split = 0;
  size_t listed = 0;
  Address previous_end = 0;
  for (const Block* head : SegmentHeads()) {
    if (head->address < previous_end) return broken("segments overlap at ", head->address);
    for (const Block* block = head; block != nullptr; block = block->next) {
      const bool is_free = block->state == State::kFree;
      const bool is_unmapped = block->state == State::kUnmapped;
      if (const Block* next = block->next) {
        if (next->address != block->end() || next->previous != block || next->pool != block->pool) {
          return broken("the segment is not tiled after ", block->address);
        }
        if ((is_free || is_unmapped) && next->state == block->state) {
          return broken("unmerged neighbours at ", block->address);
        }
      }
      if (block->pool->free.contains({block->size, block->address, nullptr}) != is_free ||
          block->pool->unmapped.contains(block->address) != is_unmapped) {
        return broken("the block at ", block->address, " is listed wrongly");
      }
      if (is_free || is_unmapped) {
        ++listed;
      } else {
        active += block->size;
      }
      if (!is_unmapped) reserved += block->size;
      if (block->state == State::kAllocated) allocated += block->size;
      if (is_free && block->split() && !block->expandable()) inactive_split += block->size;
      previous_end = block->end();
    }
  }
  for (const auto& [key, pool] : pools_) listed -= pool.free.size() + pool.unmapped.size();
  if (listed != 0) return broken("a pool lists a block that is gone");
  if (reserved != stats_.reserved_bytes.all.current ||
      allocated != stats_.allocated_bytes.all.current ||
      active != stats_.active_bytes.all.current ||
      inactive_split != stats_.inactive_split_bytes.all.current) {
    return broken("the counters disagree with the blocks");
  }
  return absl::OkStatus();
}

}  // namespace dryrun
