#include "simulator/replay/player.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "simulator/allocator/caching_allocator.h"
#include "simulator/replay/least_card.h"

namespace dryrun {
namespace {

// How many events the exact search for the smallest card may play.
constexpr int64_t kPlayerEffort = 1'000'000;

class Player {
 public:
  Player(const Recording& recording, const PlayOptions& options)
      : recording_(recording),
        options_(options),
        driver_(options.capacity, options.reuses_addresses),
        allocator_(options.config, driver_, timeline_) {
    driver_.Occupy(options.overhead);
    if (options.unlimited) driver_.Overcommit();
  }

  // A run that goes on past a failure is on a card that grows whenever it has to.
  Playback Run(bool past_failure) {
    for (const SnapshotSegment& segment : recording_.segments) Start(segment);
    allocator_.hooks().on_event = [this](const AllocatorEvent& event) {
      const bool changes_segments = event.action >= AllocatorAction::kSegmentAlloc &&
                                    event.action != AllocatorAction::kOutOfMemory;
      if (changes_segments) {
        ++own_changes_[{static_cast<int>(event.action), event.address, event.size}];
      }
    };
    for (; index_ < recording_.events.size() && (past_failure || !result_.failure); ++index_) {
      Step(recording_.events[index_]);
    }
    CompareSegmentEvents();
    result_.peak_allocated = allocator_.stats().allocated_bytes.all.peak;
    result_.peak_reserved = allocator_.stats().reserved_bytes.all.peak;
    result_.retries = allocator_.stats().num_alloc_retries;
    return result_;
  }

  Attempt attempt() const {
    // A memory fraction and early rejection refuse without asking the driver.
    const bool asks = options_.config.memory_fraction >= 1 && !options_.config.reject_early;
    const Bytes nearby = options_.capacity + (options_.capacity / 400) + 1;
    // An expandable segment's addresses grow with the card, which can change the layout too.
    const Bytes next = std::min({driver_.least_refused(), held_at_start_,
                                 options_.config.expandable_segments ? nearby : kUnlimited});
    return {!result_.failure, asks ? next : nearby,
            static_cast<int64_t>(index_ + recording_.segments.size())};
  }

 private:
  void Start(const SnapshotSegment& segment) {
    recorded_reserved_ += segment.size();
    if (!options_.as_recorded) {
      for (const SnapshotBlock& block : segment.blocks()) {
        blocks_[block.address()] = Request(block.requested_size(), segment.stream(), block.stack());
      }
      return;
    }
    for (Block* block : allocator_.Restore(Tile(segment, options_.config))) {
      blocks_[block->address] = block;
    }
    if (recorded_reserved_ + options_.overhead > options_.capacity && !options_.unlimited) {
      held_at_start_ = recorded_reserved_ + options_.overhead;
      result_.failure = {0, segment.size(), "The memory held at the start is already too much."};
      driver_.MakeElastic();
    }
  }

  Block* Request(Bytes size, int64_t stream, uint32_t stack) {
    const AllocationRequest request{.size = std::max<Bytes>(size, 1), .stream = StreamId{stream}};
    if (Block* block = allocator_.Allocate(request)) return block;
    result_.failure = {stack, size, allocator_.OutOfMemoryText(request.size, recording_.device)};
    driver_.MakeElastic();
    return allocator_.Allocate(request);
  }

  void Step(const TraceEvent& event) {
    const Bytes change = ReservedChange(event);
    const bool follows_release = index_ > 0 && ReservedChange(recording_.events[index_ - 1]) < 0;
    if (change < 0 && !follows_release && (options_.unlimited || !ReleaseWasForced())) {
      allocator_.EmptyCache();
    }
    recorded_reserved_ += change;
    if (change != 0) recorded_changes_.push_back(index_);
    if (change > 0 && options_.as_recorded) driver_.ScriptNextAddress(event.address());
    if (event.action() == TraceEvent::ALLOC) Allocate(event);
    if (event.action() == TraceEvent::OOM && !options_.unlimited) {
      // The recorded size is a block's, with the pad already in it.
      allocator_.Free(
          Request(event.size() - options_.config.request_pad, event.stream(), event.stack()));
    }
    const auto found = blocks_.find(event.address());
    const bool completes = event.action() == TraceEvent::FREE_COMPLETED;
    if (found == blocks_.end() || !(completes || event.action() == TraceEvent::FREE_REQUESTED)) {
      return;
    }
    if (found->second->state == Block::State::kAllocated) allocator_.Retire(found->second);
    if (completes) allocator_.Reclaim(blocks_.extract(found).mapped());
  }

  void Allocate(const TraceEvent& event) {
    Block* block = blocks_[event.address()] = Request(event.size(), event.stream(), event.stack());
    driver_.ScriptNextAddress(std::nullopt);
    ++result_.requests;
    CompareSegmentEvents();
    if (block->address == event.address()) {
      ++result_.matching_addresses;
    } else {
      Diverge(index_, absl::StrFormat("the allocator chose 0x%x", block->address));
    }
  }

  // A recording does not say whether the program emptied the cache or the allocator did so to make
  // room. In the second case our allocator must decide for itself.
  bool ReleaseWasForced() const {
    const auto& events = recording_.events;
    const auto next = std::find_if(events.begin() + static_cast<int64_t>(index_), events.end(),
                                   [](const auto& event) { return ReservedChange(event) >= 0; });
    if (next == events.end()) return false;
    const Bytes wanted = recorded_reserved_ + ReservedChange(*next) + options_.overhead;
    return next->action() == TraceEvent::OOM ||
           (ReservedChange(*next) > 0 && wanted > options_.capacity - options_.capacity / 20);
  }

  // Between two requests, the order in which segments are released does not matter.
  void CompareSegmentEvents() {
    for (const size_t index : std::exchange(recorded_changes_, {})) {
      const TraceEvent& event = recording_.events[index];
      ++result_.segment_events;
      if (own_changes_[{event.action(), event.address(), event.size()}]-- > 0) {
        ++result_.matching_segment_events;
      } else {
        Diverge(index, "the allocator did not do that");
      }
    }
    own_changes_.clear();
  }

  void Diverge(size_t index, absl::string_view how) {
    if (!result_.first_divergence.empty()) return;
    const TraceEvent& event = recording_.events[index];
    result_.first_divergence = absl::StrFormat("event %d is %s of %d bytes at 0x%x; %s", index,
                                               TraceEvent::Action_Name(event.action()),
                                               event.size(), event.address(), how);
  }

  const Recording& recording_;
  const PlayOptions& options_;
  Driver driver_;
  Timeline timeline_;
  CachingAllocator allocator_;
  // By recorded address.
  absl::flat_hash_map<Address, Block*> blocks_;
  size_t index_ = 0;
  Bytes recorded_reserved_ = 0;
  // Set if that is too much.
  Bytes held_at_start_ = kUnlimited;
  std::vector<size_t> recorded_changes_;
  absl::flat_hash_map<std::tuple<int, Address, Bytes>, int> own_changes_;
  Playback result_;
};

}  // namespace

Playback Play(const Recording& recording, const PlayOptions& options) {
  Player on_card(recording, options);
  Playback result = on_card.Run(/*past_failure=*/true);
  if (!result.failure) return result;
  PlayOptions larger = options;
  const Bytes lowest = std::max(options.capacity + 1, result.peak_allocated + options.overhead);
  const auto attempt = [&](Bytes capacity) {
    larger.capacity = capacity;
    Player player(recording, larger);
    const Playback there = player.Run(/*past_failure=*/false);
    if (!there.failure) {
      result.peak_allocated = there.peak_allocated;
      result.peak_reserved = there.peak_reserved;
    }
    return player.attempt();
  };
  const Bytes least = LeastCard(lowest, kPlayerEffort, attempt);
  // What it took of that card is nearly always enough, but the layout can depend on the card's
  // size.
  if (options.config.memory_fraction >= 1 &&
      !attempt(result.peak_reserved + options.overhead).served) {
    result.peak_reserved = least - options.overhead;
  }
  return result;
}

Bytes ReservedChange(const TraceEvent& event) {
  switch (event.action()) {
    case TraceEvent::SEGMENT_ALLOC:
    case TraceEvent::SEGMENT_MAP:
      return event.size();
    case TraceEvent::SEGMENT_FREE:
    case TraceEvent::SEGMENT_UNMAP:
      return -event.size();
    default:
      return 0;
  }
}

}  // namespace dryrun
