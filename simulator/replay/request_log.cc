#include "simulator/replay/request_log.h"

#include <algorithm>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/numeric/int128.h"
#include "simulator/profile.pb.h"
#include "simulator/replay/least_card.h"

namespace dryrun {
namespace {

constexpr int kTagBits = 4;
constexpr uint8_t kMore = 0x80;

}  // namespace

class RequestLog::Replayer {
 public:
  // An elastic card serves everything.
  Replayer(const Card& card, Bytes capacity, const AllocatorConfig& config, bool elastic = false)
      : driver_(capacity, card.profile().allocator().reuses_addresses()),
        allocator_(config, driver_, timeline_) {
    if (elastic) driver_.MakeElastic();
    // The card waits for all its streams before it empties its cache.
    allocator_.hooks().on_empty_cache = [this] {
      for (const auto& [address, block] : std::exchange(retired_, {})) allocator_.Reclaim(block);
    };
  }

  void Apply(Tag tag, int64_t value) {
    ++work_;
    switch (tag) {
      case Tag::kStream:
        request_.stream = StreamId{value};
        break;
      case Tag::kPool:
        request_.pool = PoolId{value};
        break;
      case Tag::kSize:
        request_.size = value;
        break;
      case Tag::kServed:
        live_[address_ += value] = Serve(request_);
        break;
      case Tag::kRetire:
        address_ += value;
        allocator_.Retire(retired_[address_] = live_.extract(address_).mapped());
        break;
      case Tag::kReclaim:
        address_ += value;
        if (auto live = live_.extract(address_)) allocator_.Free(live.mapped());
        if (auto retired = retired_.extract(address_)) allocator_.Reclaim(retired.mapped());
        break;
      case Tag::kEmpty:
        allocator_.EmptyCache();
        break;
      case Tag::kOutside:
        if (value <= 0 || driver_.elastic()) {
          driver_.Occupy(value);
        } else if (!driver_.Acquire(value)) {
          served_ = false;
        }
        outside_ += value;
        NotePeaks();
        break;
      case Tag::kCapture:
        allocator_.SetCapturing(value != 0);
        break;
      case Tag::kReleasePool:
        if (pools_.erase(PoolId{value}) > 0) allocator_.ReleasePool(PoolId{value});
        break;
    }
  }

  Block* Serve(const AllocationRequest& request) {
    if (request.pool != PoolId::kDefault && pools_.insert(request.pool).second) {
      allocator_.RetainPool(request.pool);
    }
    Block* block = allocator_.Allocate(request);
    served_ &= block != nullptr;
    NotePeaks();
    return block;
  }

  bool served() const { return served_; }
  // No card smaller than this serves the requests.
  Bytes floor() const { return floor_; }
  Result result() const {
    return {served_, allocator_.stats().reserved_bytes.all.peak, peak_total_, driver_.capacity()};
  }
  Attempt attempt() const {
    // A memory fraction and early rejection refuse without asking the driver.
    const bool asks = !allocator_.Limit() && !allocator_.config().reject_early;
    const Bytes capacity = driver_.capacity();
    const Bytes nearby = capacity + (capacity / 400) + 1;
    // An expandable segment's addresses grow with the card, which can change the layout too.
    const Bytes next = std::min(driver_.least_refused(),
                                allocator_.config().expandable_segments ? nearby : kUnlimited);
    return {served_, asks ? next : nearby, work_};
  }

 private:
  void NotePeaks() {
    const AllocatorStats& stats = allocator_.stats();
    peak_total_ = std::max(peak_total_, stats.reserved_bytes.all.current + outside_);
    floor_ = std::max(floor_, stats.requested_bytes.all.current + outside_ - Awaiting());
  }

  Bytes Awaiting() const {
    const AllocatorStats& stats = allocator_.stats();
    return stats.active_bytes.all.current - stats.allocated_bytes.all.current;
  }

  Driver driver_;
  Timeline timeline_;
  CachingAllocator allocator_;
  // By recorded address.
  absl::flat_hash_map<int64_t, Block*> live_;
  absl::btree_map<int64_t, Block*> retired_;
  absl::flat_hash_set<PoolId> pools_;
  AllocationRequest request_;
  Bytes outside_ = 0;
  Bytes peak_total_ = 0;
  Bytes floor_ = 0;
  int64_t work_ = 0;
  int64_t address_ = 0;
  bool served_ = true;
};

void RequestLog::Record(const AllocatorEvent& event) {
  if (event.action == AllocatorAction::kFreeCompleted) WriteAddress(Tag::kReclaim, event.address);
  if (!pending_) return;
  if (event.action == AllocatorAction::kOutOfMemory) {
    refusal_.reset();
    if (!full()) refusal_ = {bytes_.size(), *pending_};
    pending_.reset();
  } else if (event.action == AllocatorAction::kAlloc) {
    const AllocationRequest& request = *pending_;
    if (request.stream != last_request_.stream) {
      Write(Tag::kStream, static_cast<int64_t>(request.stream));
    }
    if (request.pool != last_request_.pool) Write(Tag::kPool, static_cast<int64_t>(request.pool));
    Write(Tag::kSize, request.size);
    WriteAddress(Tag::kServed, event.address);
    last_request_ = request;
    pending_.reset();
  }
}

// In the middle of a request it is the allocator's own retry, which a replay decides for itself.
void RequestLog::RecordEmptyCache() {
  if (!pending_) Write(Tag::kEmpty, 0);
}

void RequestLog::RecordCapture(bool begins) { Write(Tag::kCapture, begins ? 1 : 0); }

void RequestLog::RecordPoolRelease(PoolId pool) {
  Write(Tag::kReleasePool, static_cast<int64_t>(pool));
}

void RequestLog::RecordOutside(Bytes bytes) {
  if (bytes != outside_) Write(Tag::kOutside, bytes - std::exchange(outside_, bytes));
}

void RequestLog::WriteAddress(Tag tag, Address address) {
  Write(tag, (address - std::exchange(last_address_, address)) / kMinBlock);
}

// Zigzag coding keeps small negative values short. With its tag a value may pass 64 bits, which
// protobuf's varints do not hold.
void RequestLog::Write(Tag tag, int64_t value) {
  if (full()) return;
  const uint64_t zigzag = (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
  absl::uint128 word = (absl::uint128(zigzag) << kTagBits) | static_cast<uint8_t>(tag);
  for (; word >= kMore; word >>= 7) bytes_.push_back(static_cast<uint8_t>(word) | kMore);
  bytes_.push_back(static_cast<uint8_t>(word));
}

RequestLog::Result RequestLog::Replay(const Card& card, const AllocatorConfig& config,
                                      bool end_at_refusal, int64_t effort) const {
  Result result;
  const auto attempt = [&](Bytes capacity) {
    Replayer replayer(card, capacity, config);
    Play(replayer, end_at_refusal);
    result = replayer.result();
    return replayer.attempt();
  };
  const Attempt on_card = attempt(card.capacity());
  if (on_card.served) return result;
  Replayer elastic(card, card.capacity(), config, /*elastic=*/true);
  Play(elastic, end_at_refusal);
  LeastCard(std::max(on_card.next_capacity, elastic.floor()), effort, attempt);
  // What it took of that card is nearly always enough. But an expandable segment's addresses depend
  // on the card's size, and so the layout can.
  Result found = result;
  if (found.peak_total < found.capacity && config.memory_fraction >= 1 &&
      !attempt(found.peak_total).served) {
    found.peak_reserved += found.capacity - std::exchange(found.peak_total, found.capacity);
    result = found;
  }
  result.served = false;
  return result;
}

// Stops at the first failure.
void RequestLog::Play(Replayer& replayer, bool end_at_refusal) const {
  const Refusal* refusal = end_at_refusal && refusal_ ? &*refusal_ : nullptr;
  const auto end =
      refusal != nullptr ? bytes_.begin() + static_cast<int64_t>(refusal->position) : bytes_.end();
  absl::uint128 word = 0;
  int shift = 0;
  for (auto byte = bytes_.begin(); byte != end && replayer.served(); ++byte) {
    word |= absl::uint128(*byte % kMore) << shift;
    shift += 7;
    if (*byte >= kMore) continue;
    const auto zigzag = static_cast<uint64_t>(word >> kTagBits);
    replayer.Apply(static_cast<Tag>(static_cast<uint8_t>(word) % (1 << kTagBits)),
                   static_cast<int64_t>((zigzag >> 1) ^ -(zigzag & 1)));
    word = 0;
    shift = 0;
  }
  if (refusal != nullptr && replayer.served()) replayer.Serve(refusal->request);
}

}  // namespace dryrun
