#include "simulator/replay/request_log.h"

#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "simulator/profile.pb.h"

namespace dryrun {
namespace {

constexpr int kTagBits = 3;
constexpr uint8_t kMore = 0x80;

}  // namespace

class RequestLog::Replayer {
 public:
  Replayer(const Card& card, const AllocatorConfig& config)
      : driver_(card.capacity(), card.profile().allocator().reuses_addresses()),
        allocator_(config, driver_, timeline_) {}

  void Apply(Tag tag, int64_t value) {
    switch (tag) {
      case Tag::kStream:
        request_.stream = StreamId{value};
        break;
      case Tag::kPool:
        request_.pool = PoolId{value};
        if (request_.pool != PoolId::kDefault) allocator_.RetainPool(request_.pool);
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
        FinishStreams();
        allocator_.EmptyCache();
        break;
      case Tag::kOutside:
        if (value > driver_.available()) Fail();
        driver_.Occupy(value);
        break;
    }
  }

  Block* Serve(const AllocationRequest& request) {
    if (Block* block = allocator_.Allocate(request)) return block;
    // The card waits for all its streams before it gives up.
    FinishStreams();
    if (Block* block = allocator_.Allocate(request)) return block;
    Fail();
    return allocator_.Allocate(request);
  }

  Result result() const { return {served_, allocator_.stats().reserved_bytes.all.peak}; }

 private:
  void FinishStreams() {
    for (const auto& [address, block] : std::exchange(retired_, {})) allocator_.Reclaim(block);
  }

  void Fail() {
    served_ = false;
    driver_.Overcommit();
  }

  Driver driver_;
  Timeline timeline_;
  CachingAllocator allocator_;
  // By recorded address.
  absl::flat_hash_map<int64_t, Block*> live_;
  absl::btree_map<int64_t, Block*> retired_;
  AllocationRequest request_;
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

void RequestLog::RecordOutside(Bytes bytes) {
  if (bytes != outside_) Write(Tag::kOutside, bytes - std::exchange(outside_, bytes));
}

void RequestLog::WriteAddress(Tag tag, Address address) {
  Write(tag, (address - std::exchange(last_address_, address)) / kMinBlock);
}

// Zigzag coding keeps small negative values short.
void RequestLog::Write(Tag tag, int64_t value) {
  if (full()) return;
  const uint64_t zigzag = (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
  absl::uint128 word = (absl::uint128(zigzag) << kTagBits) | static_cast<uint8_t>(tag);
  for (; word >= kMore; word >>= 7) bytes_.push_back(static_cast<uint8_t>(word) | kMore);
  bytes_.push_back(static_cast<uint8_t>(word));
}

RequestLog::Result RequestLog::Replay(const Card& card, const AllocatorConfig& config,
                                      bool end_at_refusal) const {
  const Refusal* refusal = end_at_refusal && refusal_ ? &*refusal_ : nullptr;
  const auto end =
      refusal != nullptr ? bytes_.begin() + static_cast<int64_t>(refusal->position) : bytes_.end();
  Replayer replayer(card, config);
  absl::uint128 word = 0;
  int shift = 0;
  for (auto byte = bytes_.begin(); byte != end; ++byte) {
    word |= absl::uint128(*byte % kMore) << shift;
    shift += 7;
    if (*byte >= kMore) continue;
    const auto zigzag = static_cast<uint64_t>(word >> kTagBits);
    replayer.Apply(static_cast<Tag>(static_cast<uint8_t>(word) % (1 << kTagBits)),
                   static_cast<int64_t>((zigzag >> 1) ^ -(zigzag & 1)));
    word = 0;
    shift = 0;
  }
  if (refusal != nullptr) replayer.Serve(refusal->request);
  return replayer.result();
}

}  // namespace dryrun
