#include "simulator/replay/recording.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/strings/str_cat.h"
#include "simulator/allocator/driver.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

using Segments = absl::btree_map<Address, SnapshotSegment>;

// Keeps sums of sizes and addresses far from overflow.
constexpr Bytes kLargestSize = Bytes{1} << 46;
constexpr Address kLargestAddress = Address{1} << 62;
constexpr Bytes kLargestTotal = Bytes{1} << 59;
// Each card is replayed several times over, and each stream reserves addresses for a whole card.
constexpr size_t kMostDevices = 64;
constexpr size_t kMostStreams = 4096;

absl::Status CheckRange(Address address, Bytes size) {
  if (address >= 0 && address < kLargestAddress && size >= 0 && size < kLargestSize) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("it has an impossible range of ", size, " bytes at ", address));
}

absl::Status CheckAmounts(const Snapshot& snapshot) {
  Bytes total = 0;
  absl::btree_set<int64_t> streams;
  const auto add = [&](Address address, Bytes size, int64_t stream) {
    DRYRUN_RETURN_IF_ERROR(CheckRange(address, size));
    total += size;
    streams.insert(stream);
    if (total < kLargestTotal && streams.size() <= kMostStreams) return absl::OkStatus();
    return absl::InvalidArgumentError("it has more bytes or more streams than any card");
  };
  for (const SnapshotSegment& segment : snapshot.segments()) {
    DRYRUN_RETURN_IF_ERROR(add(segment.address(), segment.size(), segment.stream()));
    for (const SnapshotBlock& block : segment.blocks()) {
      DRYRUN_RETURN_IF_ERROR(CheckRange(block.address(), block.size()));
      DRYRUN_RETURN_IF_ERROR(CheckRange(block.address(), block.requested_size()));
    }
  }
  for (const TraceEvent& event : snapshot.events()) {
    DRYRUN_RETURN_IF_ERROR(add(event.address(), event.size(), event.stream()));
    // Its address is a count of free bytes.
    if (event.action() == TraceEvent::OOM) DRYRUN_RETURN_IF_ERROR(CheckRange(0, event.address()));
  }
  return absl::OkStatus();
}

Address End(const SnapshotSegment& segment) { return segment.address() + segment.size(); }

Segments::iterator Containing(Segments& segments, Address address) {
  auto found = segments.upper_bound(address);
  if (found == segments.begin()) return segments.end();
  return address < End((--found)->second) ? found : segments.end();
}

// An event does not name its pool. Expandable pools lie far apart, so the nearest run tells.
bool IsSmall(const TraceEvent& event, const Segments& final_segments) {
  if (event.action() == TraceEvent::SEGMENT_FREE) return event.size() == kSmallSegment;
  if (final_segments.empty()) return event.size() < kDefaultLargeSegment;
  const auto above = final_segments.upper_bound(event.address());
  if (above == final_segments.begin()) return above->second.small();
  const SnapshotSegment& below = std::prev(above)->second;
  const bool above_is_nearer = above != final_segments.end() &&
                               above->first - event.address() < event.address() - End(below);
  return (above_is_nearer ? above->second : below).small();
}

void UndoMap(const TraceEvent& event, Segments& segments) {
  const Address end = event.address() + event.size();
  for (Address at = event.address(); at < end;) {
    const auto found = Containing(segments, at);
    if (found == segments.end()) return;
    SnapshotSegment tail = found->second;
    found->second.set_size(at - found->first);
    at = End(tail);
    tail.set_address(end);
    tail.set_size(at - end);
    if (tail.size() > 0) segments[end] = tail;
  }
}

// Joins runs of pages that touch, and keeps an empty run only to mark where a segment starts.
std::vector<SnapshotSegment> JoinRuns(const Segments& segments) {
  std::vector<SnapshotSegment> result;
  for (const auto& [address, segment] : segments) {
    const bool continues = segment.expandable() && !result.empty() && result.back().expandable() &&
                           result.back().stream() == segment.stream() &&
                           result.back().small() == segment.small();
    if (continues && End(result.back()) == address) {
      result.back().set_size(result.back().size() + segment.size());
    } else if (segment.size() > 0 || (segment.expandable() && !continues)) {
      result.push_back(segment);
    }
  }
  return result;
}

absl::Status RewindDevice(const Snapshot& snapshot, Recording& recording) {
  Segments segments;
  absl::btree_map<Address, SnapshotBlock> in_use;
  for (const SnapshotSegment& segment : snapshot.segments()) {
    if (segment.device() != recording.device) continue;
    (segments[segment.address()] = segment).clear_blocks();
    recording.expandable |= segment.expandable();
    for (const SnapshotBlock& block : segment.blocks()) {
      if (block.state() != SnapshotBlock::INACTIVE) in_use[block.address()] = block;
    }
  }
  const Segments final_segments = segments;
  for (auto event = recording.events.rbegin(); event != recording.events.rend(); ++event) {
    const TraceEvent::Action action = event->action();
    recording.expandable |= action == TraceEvent::SEGMENT_MAP;
    if (action == TraceEvent::ALLOC) in_use.erase(event->address());
    if (action == TraceEvent::SEGMENT_ALLOC) segments.erase(event->address());
    if (action == TraceEvent::SEGMENT_MAP) UndoMap(*event, segments);
    if (action == TraceEvent::FREE_COMPLETED) {
      SnapshotBlock& block = in_use[event->address()] = {};
      block.set_address(event->address());
      block.set_requested_size(event->size());
      block.set_state(SnapshotBlock::ACTIVE_ALLOCATED);
    }
    if (action == TraceEvent::SEGMENT_FREE || action == TraceEvent::SEGMENT_UNMAP) {
      // Empty runs left by later maps would hide this one from a search by address.
      segments.erase(segments.lower_bound(event->address()),
                     segments.lower_bound(event->address() + event->size()));
      SnapshotSegment& segment = segments[event->address()];
      segment.set_address(event->address());
      segment.set_size(event->size());
      segment.set_stream(event->stream());
      segment.set_expandable(action == TraceEvent::SEGMENT_UNMAP);
      segment.set_small(IsSmall(*event, final_segments));
    }
  }
  recording.segments = JoinRuns(segments);
  auto segment = recording.segments.begin();
  Address taken_up_to = 0;
  for (const auto& [address, block] : in_use) {
    while (segment != recording.segments.end() && End(*segment) <= address) ++segment;
    const Address end = address + std::max<Bytes>({block.size(), block.requested_size(), 1});
    if (segment == recording.segments.end() || end > End(*segment) ||
        address < std::max(segment->address(), taken_up_to)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "its history does not lead to its segments (see the block at 0x", absl::Hex(address),
          "); take the snapshot while history is still being recorded"));
    }
    taken_up_to = end;
    *segment->add_blocks() = block;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Recording>> Rewind(const Snapshot& snapshot) {
  DRYRUN_RETURN_IF_ERROR(CheckAmounts(snapshot));
  absl::btree_map<int, Recording> by_device;
  for (const SnapshotSegment& segment : snapshot.segments()) by_device[segment.device()];
  for (const TraceEvent& event : snapshot.events()) {
    by_device[event.device()].events.push_back(event);
  }
  if (by_device.empty()) return absl::InvalidArgumentError("it has no segments and no history");
  if (by_device.size() > kMostDevices) {
    return absl::InvalidArgumentError(absl::StrCat("it has ", by_device.size(), " cards"));
  }
  std::vector<Recording> recordings;
  for (auto& [device, recording] : by_device) {
    recording.device = device;
    DRYRUN_RETURN_IF_ERROR(RewindDevice(snapshot, recording));
    recordings.push_back(std::move(recording));
  }
  return recordings;
}

SnapshotSegment Tile(const SnapshotSegment& segment, const AllocatorConfig& config) {
  SnapshotSegment tiled = segment;
  tiled.clear_blocks();
  Address filled = segment.address();
  const auto add_gap_up_to = [&](Address end) {
    if (end == filled) return;
    SnapshotBlock& gap = *tiled.add_blocks();
    gap.set_address(filled);
    gap.set_size(end - filled);
  };
  for (int i = 0; i < segment.blocks_size(); ++i) {
    SnapshotBlock block = segment.blocks(i);
    const Address next =
        i + 1 < segment.blocks_size() ? segment.blocks(i + 1).address() : End(segment);
    if (block.size() == 0) {
      const Bytes room = next - block.address();
      const Bytes size = std::max(config.BlockSize(block.requested_size()), kMinBlock);
      // The large pool leaves no remainder of 1 MiB or less, so the block must have included it.
      const Bytes kept_rest = segment.small() || segment.expandable() ? 0 : kLargestSmallBlock;
      block.set_size(room - size <= kept_rest ? room : size);
    }
    add_gap_up_to(block.address());
    filled = block.address() + block.size();
    *tiled.add_blocks() = std::move(block);
  }
  add_gap_up_to(End(segment));
  return tiled;
}

}  // namespace dryrun
