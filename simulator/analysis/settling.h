// Tells when a card's memory has settled, so that more steps like the last can show nothing new.
//
// The allocator is deterministic. If every step makes the same requests, and one ends in a state in
// which an earlier one ended, then the steps between them repeat for ever. The two need not be
// neighbours: a loss that outlives its step takes turns between two addresses.
#pragma once

#include <cstdint>

#include "absl/container/flat_hash_set.h"
#include "simulator/ledger.h"

namespace dryrun {

class SettlingDetector {
 public:
  void Add(const Allocation& allocation) { Change(allocation, 1); }
  void Remove(const Allocation& allocation) { Change(allocation, -1); }
  void UseWorkspace(Bytes size);
  // `held` is all that the process has taken from the card.
  void CompleteStep(Bytes held);
  void RestartSteps();

  bool settled() const { return settled_; }

 private:
  void Change(const Allocation& allocation, int64_t sign);

  // Hashes: of the live blocks in any order, and of a step's requests in theirs.
  uint64_t blocks_ = 0;
  uint64_t requests_ = 0;
  uint64_t last_requests_ = 0;
  int64_t steps_ = 0;
  // How many of the latest steps made the same requests, and the states before and after each.
  int64_t alike_ = 0;
  absl::flat_hash_set<uint64_t> states_;
  uint64_t last_state_ = 0;
  bool settled_ = false;
};

}  // namespace dryrun
