// What a running program asked of its allocator, kept so that the same requests can be served again
// under other settings. A request costs about a dozen bytes, and the log stops at a fixed size, so
// host memory does not grow with a run's length. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "simulator/allocator/caching_allocator.h"
#include "simulator/card.h"

namespace dryrun {

class RequestLog {
 public:
  struct Result {
    // On the card itself. If not, the figures are for the smallest larger card that serves them.
    bool served = true;
    Bytes peak_reserved = 0;
    // With what was held outside the allocator.
    Bytes peak_total = 0;
    Bytes capacity = 0;
  };

  explicit RequestLog(Bytes limit = 16 * kMiB) : limit_(limit) {}

  // Announces the request that the allocator's next events are about.
  void Begin(const AllocationRequest& request) { pending_ = request; }
  void Record(const AllocatorEvent& event);
  // A freed block that must wait for another stream.
  void RecordDeferredFree(Address address) { WriteAddress(Tag::kRetire, address); }
  void RecordEmptyCache();
  void RecordCapture(bool begins);
  // A private pool lost its last reference.
  void RecordPoolRelease(PoolId pool);
  // What the process now holds outside the allocator.
  void RecordOutside(Bytes bytes);

  // Later requests were dropped.
  bool full() const { return std::ssize(bytes_) >= limit_; }

  // With `end_at_refusal`, the latest request that failed in the recorded run is the last one.
  // `effort` is LeastCard's.
  Result Replay(const Card& card, const AllocatorConfig& config, bool end_at_refusal,
                int64_t effort = 0) const;

 private:
  // The low bits of each word. A kSize word is followed by the kServed word of its address.
  enum class Tag : uint8_t {
    kStream,
    kPool,
    kSize,
    kServed,
    kRetire,
    kReclaim,
    kEmpty,
    kOutside,
    kCapture,
    kReleasePool,
  };
  struct Refusal {
    size_t position;
    AllocationRequest request;
  };
  class Replayer;

  void Play(Replayer& replayer, bool end_at_refusal) const;
  void Write(Tag tag, int64_t value);
  void WriteAddress(Tag tag, Address address);

  const Bytes limit_;
  // Variable-length words.
  std::deque<uint8_t> bytes_;
  std::optional<AllocationRequest> pending_;
  std::optional<Refusal> refusal_;
  // Streams, pools, addresses and outside bytes are written as changes from these.
  AllocationRequest last_request_;
  Address last_address_ = 0;
  Bytes outside_ = 0;
};

}  // namespace dryrun
