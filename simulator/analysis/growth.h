// Finds call stacks whose allocations pile up from one step to the next. Not thread-safe.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "simulator/ledger.h"

namespace dryrun {

class RankReport;

class GrowthDetector {
 public:
  void Add(const Allocation& allocation) { Change(allocation, 1); }
  void Remove(const Allocation& allocation) { Change(allocation, -1); }
  void CompleteStep();
  void RestartSteps();
  // Leaves the stack out of the report.
  void Expect(StackId stack) { expected_.insert(stack); }

  void Describe(RankReport& rank) const;

 private:
  struct Held {
    Bytes bytes = 0;
    int64_t blocks = 0;
  };
  // A run of steps over which what one stack holds has never fallen.
  struct Trend {
    Held now;
    Held at_last_step;
    Held at_start;
    int64_t first_step = 0;
    int64_t rises = 0;
    int64_t last_rise = 0;
  };

  void Change(const Allocation& allocation, int64_t sign);
  bool Grows(const Trend& trend) const;

  // By StackId.
  std::vector<Trend> trends_;
  absl::flat_hash_set<StackId> expected_;
  int64_t steps_ = 0;
};

}  // namespace dryrun
