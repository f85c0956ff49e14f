// One card's memory as its driver sees it: a byte count and addresses with nothing behind them.
// Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tracing/bytes.h"

namespace dryrun {

using Address = int64_t;

// The start of the `index`th of several separate ranges, each 60 PiB long, that no host can map.
// Code that dereferences a device pointer therefore faults at once. x86-64 faults because the top
// byte is not zero. arm64 ignores that byte, and faults because the rest is 2^52 or more.
constexpr Address UnmappableRange(int index) {
  return (Address{index + 2} << 56) + (Address{1} << 52);
}

class Driver {
 public:
  explicit Driver(Bytes capacity, bool reuses_addresses = false, int device_index = 0)
      : capacity_(capacity),
        limit_(capacity),
        reuses_addresses_(reuses_addresses),
        next_address_(UnmappableRange(device_index)) {}

  Bytes capacity() const { return capacity_; }
  Bytes available() const { return std::max<Bytes>(capacity_ - used_, 0); }

  [[nodiscard]] bool Acquire(Bytes bytes) {
    if (used_ + bytes > limit_ && !overcommitted_) {
      least_refused_ = std::min(least_refused_, used_ + bytes);
      return false;
    }
    used_ += bytes;
    return true;
  }
  // For memory that the card's software takes without asking.
  void Occupy(Bytes bytes) { used_ += bytes; }
  void Release(Bytes bytes) { used_ -= bytes; }

  // The smallest card that would have granted something that this one refused.
  Bytes least_refused() const { return least_refused_; }

  // From now on every Acquire succeeds.
  void Overcommit() { overcommitted_ = true; }
  bool overcommitted() const { return overcommitted_; }

  // Lets a run go on past a failure. An elastic card still refuses, so that caches are emptied, but
  // an allocator with nothing left to give back may Stretch it.
  void MakeElastic() { elastic_ = true; }
  bool elastic() const { return elastic_; }
  // Grows the card by whatever `take` acquires.
  template <typename Take>
  auto Stretch(Take take) {
    const bool before = std::exchange(overcommitted_, true);
    auto taken = take();
    overcommitted_ = before;
    limit_ = std::max(limit_, used_);
    return taken;
  }

  Address TakeAddresses(Bytes size) {
    if (scripted_address_) return *std::exchange(scripted_address_, std::nullopt);
    if (std::vector<Address>& returned = returned_[size]; !returned.empty()) {
      const Address address = returned.back();
      returned.pop_back();
      return address;
    }
    return std::exchange(next_address_, next_address_ + RoundUp(size, 2 * kMiB));
  }
  void ReturnAddresses(Address address, Bytes size) {
    if (reuses_addresses_) returned_[size].push_back(address);
  }
  // The next range starts here, as it did on a recorded card.
  void ScriptNextAddress(std::optional<Address> address) { scripted_address_ = address; }

 private:
  const Bytes capacity_;
  Bytes limit_;
  const bool reuses_addresses_;
  Bytes used_ = 0;
  Bytes least_refused_ = INT64_MAX;
  bool overcommitted_ = false;
  bool elastic_ = false;
  Address next_address_;
  std::optional<Address> scripted_address_;
  absl::flat_hash_map<Bytes, std::vector<Address>> returned_;
};

}  // namespace dryrun
