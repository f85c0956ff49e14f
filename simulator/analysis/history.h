// One card's memory over a whole run, by category, and its layout at the peak. Not thread-safe.
//
// The run is cut into at most kMostSamples equal stretches of allocations, and each is represented
// by its highest moment, so the peak is always among them. An allocation's category is known only
// when it dies (see Ledger), so that is when it is added to the samples it lived through.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "simulator/allocator/caching_allocator.h"
#include "simulator/ledger.h"

namespace dryrun {

class History;

class HistoryRecorder {
 public:
  static constexpr size_t kMostSamples = 2048;

  // `ledger` must outlive the recorder.
  explicit HistoryRecorder(const Ledger& ledger) : ledger_(ledger) {}

  void Record(const AllocatorEvent& event);
  // After the ledger has added it.
  void Add(const Allocation& allocation, Bytes outside);
  // These two before the ledger hears of it.
  void Remove(const Allocation& allocation);
  void EnterPhase(Phase phase);
  void RestartSteps();

  void Describe(History& history) const;

 private:
  struct Sample {
    int64_t sequence = 0;
    int64_t step = 0;
    Bytes allocated = 0;
    Bytes reserved = 0;
    Bytes outside = 0;
    // By Category.
    std::array<Bytes, kCategories> bytes{};
    // Activations that become temporaries if a backward pass comes next.
    Bytes forward_scratch = 0;
  };
  using Ranges = absl::btree_map<Address, Bytes>;

  void Halve();
  void DescribeSegments(History& history) const;

  const Ledger& ledger_;
  std::vector<Sample> samples_;
  int64_t stretch_ = 1;
  Bytes reserved_ = 0;
  Ranges mapped_;
  Bytes peak_ = 0;
  Ranges mapped_at_peak_;
  // What turns that into mapped_. Dropped once a copy would be cheaper.
  std::optional<std::vector<AllocatorEvent>> since_peak_{std::in_place};
};

}  // namespace dryrun
