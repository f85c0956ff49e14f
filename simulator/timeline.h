// A model of when one card's streams finish their work, relative to the host that feeds them.
//
// The host runs ahead of the card, so an event is usually still pending when the next request
// reaches the allocator. That decides when a block shared between streams can be reused. The times
// are estimates and repeat exactly from run to run. Not thread-safe.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "simulator/ids.h"

namespace dryrun {

using Seconds = double;

// What a card's time goes to. Where several overlap, the first counts.
enum class Activity : uint8_t { kComputing, kCopying, kCommunicating, kWaitingForRanks };

class Timeline {
 public:
  void Launch(StreamId stream, Seconds duration) {
    Seconds& oldest = in_flight_[launches_++ % in_flight_.size()];
    host_ = std::max(host_ + kLaunchCost, oldest);
    oldest = Append(stream, duration);
  }
  // Costs the host nothing, as the kernels of a captured graph do. Returns when it ends.
  Seconds Append(StreamId stream, Seconds duration) {
    Seconds& busy_until = busy_until_[stream];
    last_start_ = std::max(busy_until, host_);
    return busy_until = last_start_ + duration;
  }
  // When the latest launch starts to run.
  Seconds last_start() const { return last_start_; }

  Seconds host_time() const { return host_; }

  // When an event recorded on `stream` now would complete.
  Seconds Record(StreamId stream) { return std::max(busy_until_[stream], host_); }
  bool Completed(Seconds event) const { return event <= host_; }

  void StreamWait(StreamId stream, Seconds event) {
    busy_until_[stream] = std::max(busy_until_[stream], event);
  }
  void HostWait(Seconds event) { host_ = std::max(host_, event); }
  void Synchronize() { HostWait(AllDoneAt()); }

  Seconds AllDoneAt() const {
    Seconds latest = host_;
    for (const auto& [stream, busy_until] : busy_until_) latest = std::max(latest, busy_until);
    return latest;
  }

 private:
  // What an eager framework spends on the host for one operator.
  static constexpr Seconds kLaunchCost = 10e-6;

  Seconds host_ = 0;
  Seconds last_start_ = 0;
  absl::flat_hash_map<StreamId, Seconds> busy_until_;
  // The host blocks once this many launches are unfinished.
  std::array<Seconds, 1024> in_flight_{};
  size_t launches_ = 0;
};

}  // namespace dryrun
