#include "simulator/allocator/dynamic_pool.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "simulator/profile.pb.h"

namespace dryrun {
namespace {

using State = Block::State;

constexpr Bytes kHugePage = 2 * kMiB;
constexpr Bytes kDefaultIncrease = kGiB;

constexpr Bytes RoundDown(Bytes value, Bytes unit) { return value / unit * unit; }

Address PageAt(const Block& block, Address address) {
  return block.page_origin + RoundDown(address - block.page_origin, block.page_size);
}

Address FirstWholePage(const Block& block, Bytes skipped = 0) {
  return PageAt(block, block.address + skipped + block.page_size - 1);
}

// The pages that lie wholly inside an unmapped block, once its first `skipped` bytes are gone.
Bytes WholePages(const Block& block, Bytes skipped = 0) {
  return std::max<Bytes>(PageAt(block, block.end()) - FirstWholePage(block, skipped), 0);
}

bool Is(const Block* block, State state) { return block != nullptr && block->state == state; }

Bytes TotalSize(const absl::btree_set<FreeBlock>& blocks) {
  Bytes total = 0;
  for (const FreeBlock& block : blocks) total += block.size;
  return total;
}

}  // namespace

absl::StatusOr<DynamicPoolConfig> DynamicPoolConfig::Parse(const Profile& profile,
                                                           absl::string_view settings) {
  DynamicPoolConfig config{.vmm = profile.allocator().dynamic_pool_vmm()};
  bool gigabyte_pages = false;
  const std::string bare = absl::StrReplaceAll(settings, {{" ", ""}, {"\"", ""}, {"'", ""}});
  // As in MindSpore, keys and switch values that mean nothing to the pool are passed over.
  for (const absl::string_view entry : absl::StrSplit(bare, absl::ByAnyChar(",;"))) {
    const std::pair<absl::string_view, absl::string_view> parts = absl::StrSplit(entry, ':');
    auto [key, value] = parts;
    const bool on = value == "True" || value == "true";
    if (key == "enable_vmm" && (on || value == "False" || value == "false")) config.vmm = on;
    if (key == "enable_small_pool") config.small_pool = on;
    if (key == "enable_mem_huge_1g") gigabyte_pages = on;
    if (key != "vmm_align_size") continue;
    int megabytes = 0;
    if (!absl::ConsumeSuffix(&value, "MB") || !absl::SimpleAtoi(value, &megabytes) ||
        megabytes <= 0 || megabytes % 2 != 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "MS_ALLOC_CONF: vmm_align_size must be a multiple of 2MB, such as 4MB, not '",
          parts.second, "'"));
    }
    config.page_size = megabytes * kMiB;
  }
  if (gigabyte_pages) config.page_size = kGiB;
  return config;
}

absl::StatusOr<Bytes> DynamicPoolConfig::Budget(Bytes free) const {
  if (sizes.most && *sizes.most >= free) {
    return absl::InvalidArgumentError(
        absl::StrCat("MindSpore's max_size (max_device_memory) is ", FormatBytes(*sizes.most),
                     ", but must be below the card's free memory, ", FormatBytes(free)));
  }
  const Bytes wanted = sizes.most.value_or(RoundDown(free * 15 / 16, kHugePage) - 10 * kMiB);
  return RoundDown(std::max<Bytes>(wanted, 0), vmm ? page_size : kMinBlock);
}

DynamicPool::DynamicPool(const DynamicPoolConfig& config, Driver& driver,
                         const CachingAllocator::Hooks& hooks)
    : config_(config), driver_(driver), hooks_(hooks), budget_(driver.available()) {
  if (config_.vmm || config_.sizes.initial == 0) return;
  const Bytes half = RoundUp(config_.sizes.initial / 2, kMinBlock);
  for (const bool persistent : {true, false}) {
    if (Block* block = AddSegment(GetArena(StreamId::kDefault, persistent, half), half)) {
      Enlist(block);
    }
  }
}

Block* DynamicPool::Allocate(const AllocationRequest& request, bool persistent) {
  const Bytes size = RoundUp(request.size + kRequestPad, kMinBlock);
  Block* block = Search(request.stream, persistent, size);
  if (block == nullptr && driver_.overcommitted()) {
    may_overcommit_ = true;
    block = Search(request.stream, persistent, size);
    may_overcommit_ = false;
  }
  if (block == nullptr) return nullptr;
  block->requested = request.size;
  block->stack = request.stack;
  allocated_.Add(block->size);
  reserved_.peak = std::max(reserved_.peak, reserved_.current);
  auto& [start, segment] = *std::prev(segments_.upper_bound(block->address));
  const Bytes longer = std::max<Bytes>(block->end() - start - segment.span, 0);
  segment.span += longer;
  spans_ += longer;
  peak_with_fragments_ = std::max(peak_with_fragments_, config_.vmm ? reserved_.current : spans_);
  Emit(AllocatorAction::kAlloc, *block, request.size);
  return block;
}

void DynamicPool::Free(Block* block) {
  Emit(AllocatorAction::kFreeRequested, *block, block->requested);
  Emit(AllocatorAction::kFreeCompleted, *block, block->requested);
  allocated_.Add(-block->size);
  block->state = State::kFree;
  Enlist(Merge(block));
}

bool DynamicPool::Owns(const Block& block) const {
  return std::ranges::any_of(arenas_,
                             [&block](const auto& entry) { return &entry.second == block.pool; });
}

Bytes DynamicPool::EmptyCache() {
  const Bytes before = reserved_.current;
  if (config_.vmm) {
    UnmapIdleBlocks();
    reserved_.current -= std::exchange(spare_page_bytes_, 0);
  } else {
    ReleaseIdleSegments();
  }
  driver_.Release(before - reserved_.current);
  return before - reserved_.current;
}

DynamicPool::Arena& DynamicPool::GetArena(StreamId stream, bool persistent, Bytes size) {
  const bool small = config_.small_pool && !persistent && size <= kLargestSmallBlock;
  Arena& arena = arenas_[{stream, persistent, small}];
  arena.stream = stream;
  arena.persistent = persistent;
  arena.small = small;
  return arena;
}

Block* DynamicPool::Search(StreamId stream, bool persistent, Bytes size) {
  Arena* arena = &GetArena(stream, persistent, size);
  if (Block* block = Take(*arena, size)) return block;
  if (config_.vmm) {
    UnmapIdleBlocks();
    if (Block* block = Take(*arena, size)) return block;
  } else if (persistent) {
    // From here on it is the common arena that grows.
    arena = &GetArena(stream, false, size);
    if (Block* block = Take(*arena, size)) return block;
  }
  if (Block* block = TakeNewSegment(*arena, size)) return block;
  return persistent ? nullptr : Take(GetArena(stream, true, size), size);
}

Block* DynamicPool::Take(Arena& arena, Bytes size) {
  if (arena.segment_count == 0) return TakeNewSegment(arena, size);
  const FreeBlock wanted{size, 0, nullptr};
  if (const auto fit = arena.idle.lower_bound(wanted); fit != arena.idle.end()) {
    return Carve(fit->block, size);
  }
  if (!config_.vmm) return nullptr;
  if (Block* block = ExtendIdleBlock(arena, size)) return block;
  const auto fit = arena.unmapped_by_size.lower_bound(wanted);
  return fit == arena.unmapped_by_size.end() ? nullptr : Carve(fit->block, size);
}

// Only the largest idle block with enough unmapped room behind it is tried.
Block* DynamicPool::ExtendIdleBlock(Arena& arena, Bytes size) {
  const auto idle = std::find_if(arena.idle.rbegin(), arena.idle.rend(), [size](const auto& free) {
    return Is(free.block->next, State::kUnmapped) && free.size + free.block->next->size >= size;
  });
  if (idle == arena.idle.rend()) return nullptr;
  Block* block = idle->block;
  if (Carve(block->next, size - block->size) == nullptr) return nullptr;
  Delist(block);
  AbsorbNext(block);
  block->state = State::kAllocated;
  return block;
}

Block* DynamicPool::TakeNewSegment(Arena& arena, Bytes size) {
  Block* block = AddSegment(arena, size);
  if (block == nullptr) return nullptr;
  Enlist(block);
  return Carve(block, size);
}

Block* DynamicPool::AddSegment(Arena& arena, Bytes at_least) {
  const Bytes size = SegmentSize(arena.persistent, at_least);
  if (size < at_least) return nullptr;
  const Address address = driver_.TakeAddresses(size);
  Block* block = NewBlock({.address = address, .size = size, .pool = &arena});
  if (config_.vmm) {
    block->state = State::kUnmapped;
    block->page_origin = address;
    block->page_size = config_.page_size;
  } else {
    driver_.Occupy(size);
    reserved_.current += size;
    Emit(AllocatorAction::kSegmentAlloc, *block, size);
  }
  segments_[address] = {
      .size = size, .stream = arena.stream, .persistent = arena.persistent, .head = block};
  ++arena.segment_count;
  return block;
}

Bytes DynamicPool::SegmentSize(bool persistent, Bytes at_least) const {
  const Bytes room = config_.vmm ? budget_ : driver_.available();
  if (room < at_least && may_overcommit_) {
    return config_.vmm ? RoundUp(at_least, config_.page_size) : at_least;
  }
  if (config_.vmm || room == 0) return room;
  Bytes size = kDefaultIncrease;
  if (!persistent && config_.sizes.increase != kDefaultIncrease) {
    // A chosen size leaves one unit for the persistent arena.
    size = std::clamp(room > size ? room - size : room, Bytes{1}, config_.sizes.increase);
  }
  while (size < at_least) size *= 2;
  return std::min(size, room);
}

// Allocates the start of a listed block. Null if there are no pages for it.
Block* DynamicPool::Carve(Block* block, Bytes size) {
  if (block->size - size < kMinBlock) size = block->size;
  if (block->state == State::kUnmapped && !MapHead(*block, size)) return nullptr;
  Delist(block);
  if (size < block->size) {
    Block* rest = NewBlock(*block);
    rest->address += size;
    rest->size -= size;
    rest->previous = block;
    if (rest->next != nullptr) rest->next->previous = rest;
    block->next = rest;
    block->size = size;
    Enlist(rest);
  }
  block->state = State::kAllocated;
  return block;
}

bool DynamicPool::MapHead(const Block& unmapped, Bytes size) {
  const Bytes needed = WholePages(unmapped) - WholePages(unmapped, size);
  const Bytes lacking = std::max<Bytes>(needed - spare_page_bytes_, 0);
  // Pages are taken one by one, and those of a mapping that fails stay with the pool.
  const Bytes taken = may_overcommit_
                          ? lacking
                          : std::min(lacking, RoundDown(driver_.available(), config_.page_size));
  driver_.Occupy(taken);
  reserved_.current += taken;
  spare_page_bytes_ += taken;
  if (taken < lacking) return false;
  spare_page_bytes_ -= needed;
  Emit(AllocatorAction::kSegmentMap, unmapped, needed, FirstWholePage(unmapped));
  return true;
}

void DynamicPool::UnmapIdleBlocks() {
  for (auto& [key, arena] : arenas_) {
    for (const FreeBlock& idle : std::exchange(arena.idle, {})) {
      Block* block = idle.block;
      Bytes released = 0;
      for (const Block* neighbour : {block->previous, block->next}) {
        if (Is(neighbour, State::kUnmapped)) released -= WholePages(*neighbour);
      }
      block->state = State::kUnmapped;
      block = Merge(block);
      released += WholePages(*block);
      spare_page_bytes_ += released;
      Emit(AllocatorAction::kSegmentUnmap, *block, released,
           std::max(FirstWholePage(*block), PageAt(*block, idle.address)));
      Enlist(block);
    }
  }
}

void DynamicPool::ReleaseIdleSegments() {
  for (auto& [key, arena] : arenas_) {
    for (const FreeBlock& idle : std::exchange(arena.idle, {})) {
      if (idle.block->split()) {
        Enlist(idle.block);
        continue;
      }
      Emit(AllocatorAction::kSegmentFree, *idle.block, idle.size);
      spans_ -= segments_.extract(idle.address).mapped().span;
      reserved_.current -= idle.size;
      --arena.segment_count;
      spare_blocks_.push_back(idle.block);
    }
  }
}

Block* DynamicPool::NewBlock(const Block& like) {
  if (spare_blocks_.empty()) return &blocks_.emplace_back(like);
  Block* block = spare_blocks_.back();
  spare_blocks_.pop_back();
  *block = like;
  return block;
}

// Joins an unlisted block with the neighbours that share its state.
Block* DynamicPool::Merge(Block* block) {
  if (Is(block->next, block->state)) {
    Delist(block->next);
    AbsorbNext(block);
  }
  if (!Is(block->previous, block->state)) return block;
  Block* previous = block->previous;
  Delist(previous);
  AbsorbNext(previous);
  return previous;
}

void DynamicPool::AbsorbNext(Block* block) {
  spare_blocks_.push_back(block->next);
  block->size += block->next->size;
  block->next = block->next->next;
  if (block->next != nullptr) block->next->previous = block;
}

absl::btree_set<FreeBlock>& DynamicPool::ListOf(const Block& block) {
  auto& arena = static_cast<Arena&>(*block.pool);
  return block.state == State::kUnmapped ? arena.unmapped_by_size : arena.idle;
}

void DynamicPool::Enlist(Block* block) {
  ListOf(*block).insert({block->size, block->address, block});
}

void DynamicPool::Delist(const Block* block) {
  ListOf(*block).erase({block->size, block->address, nullptr});
}

void DynamicPool::Emit(AllocatorAction action, const Block& block, Bytes size,
                       std::optional<Address> from) const {
  if (!hooks_.on_event || size == 0) return;
  const StackId stack = block.state == State::kAllocated ? block.stack : StackId::kUnknown;
  hooks_.on_event({action, from.value_or(block.address), size, block.pool->stream, stack});
}

Bytes DynamicPool::idle_bytes() const {
  Bytes total = 0;
  for (const auto& [key, arena] : arenas_) total += TotalSize(arena.idle);
  return total;
}

Bytes DynamicPool::unmapped_bytes() const {
  Bytes total = 0;
  for (const auto& [key, arena] : arenas_) total += TotalSize(arena.unmapped_by_size);
  return total;
}

std::string DynamicPool::OutOfMemoryText(Bytes request) const {
  return absl::StrFormat(
      "MindSpore's memory pool cannot allocate %s (%s budget; %s in use; %s reserved; VMM %s).",
      FormatBytes(request), FormatBytes(budget_), FormatBytes(allocated_.current),
      FormatBytes(reserved_.current), config_.vmm ? "on" : "off");
}

absl::Status DynamicPool::CheckInvariants() const {
  Bytes addresses = 0;
  for (const auto& [address, segment] : segments_) addresses += segment.size;
  if (allocated_.current + idle_bytes() + unmapped_bytes() != addresses) {
    return absl::InternalError("the blocks do not add up to the segments");
  }
  Bytes backed = addresses + spare_page_bytes_;
  for (const auto& [key, arena] : arenas_) {
    for (const auto* list : {&arena.idle, &arena.unmapped_by_size}) {
      for (const auto& [size, address, block] : *list) {
        const bool tiles = (block->next == nullptr || block->next->address == block->end()) &&
                           (block->previous == nullptr || block->previous->end() == address);
        if (!tiles || size != block->size || list != &ListOf(*block) ||
            Is(block->next, block->state)) {
          return absl::InternalError(absl::StrCat("bad block at ", address));
        }
        if (block->state == State::kUnmapped) backed -= WholePages(*block);
      }
    }
  }
  return backed == reserved_.current ? absl::OkStatus()
                                     : absl::InternalError("reserved bytes are miscounted");
}

}  // namespace dryrun
