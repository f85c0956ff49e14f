// Says what held a card's memory at its peak. Not thread-safe.
//
// An allocation's category follows from its lifetime unless someone tags it. What backward leaves
// behind is a gradient, what the optimizer leaves behind is its state, and what is made and freed
// within one phase of a training step is a temporary. Because that is known only later, the ledger
// keeps the records of the peak's allocations even after they are freed, until the next peak.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "simulator/allocator/block.h"
#include "tracing/call_sites.h"

namespace dryrun {

class Peak;

enum class Phase : uint8_t { kSetup, kForward, kBackward, kOptimizer };
enum class Category : uint8_t {
  kParameter,
  kGradient,
  kOptimizerState,
  kActivation,
  kTemporary,
  kKvCache,
};
inline constexpr size_t kCategories = 6;

const char* NameOf(Phase phase);

// Valid from Simulator::Allocate until Simulator::Free.
struct Allocation {
  // Null once freed.
  Block* block = nullptr;
  Address address = 0;
  Bytes size = 0;
  int device = 0;
  Site site;
  Category category = Category::kActivation;
  bool tagged = false;
  // Order of allocation, from 1. An unused record has 0.
  int64_t sequence = 0;
};

class Ledger {
 public:
  Allocation* Add(Block* block, const Site& site, std::optional<Category> category);
  void Remove(Allocation* allocation);

  void EnterPhase(Phase phase);
  void CompleteStep() { ++step_; }
  void RestartSteps() { step_ = peak_.step = 1; }

  Phase phase() const { return phase_; }
  int64_t step() const { return step_; }
  Bytes bytes() const { return bytes_; }
  Bytes peak_bytes() const { return peak_.bytes; }
  // The sequence number of the last allocation before this phase.
  int64_t phase_began_at() const { return phase_began_at_; }

  // Untagged and made in this phase: a temporary if freed now, provided that the phase is training.
  bool IsScratch(const Allocation& allocation) const {
    return !allocation.tagged && allocation.sequence > phase_began_at_;
  }
  Category CategoryIfFreed(const Allocation& allocation) const;
  // Only when backward begins is it clear that the phase before was training, and not inference.
  bool EndsTrainingForward(Phase next) const {
    return next == Phase::kBackward && phase_ != Phase::kOptimizer;
  }

  std::vector<const Allocation*> Live() const;
  std::vector<const Allocation*> AtPeak() const;

  // Fills in all but fragmentation and runtime overhead.
  void Describe(Peak& peak) const;

 private:
  struct Moment {
    Bytes bytes = 0;
    int64_t sequence = 0;
    int64_t step = 1;
    Phase phase = Phase::kSetup;
    StackId stack = StackId::kUnknown;
  };

  void Recycle(Allocation* allocation);

  std::deque<Allocation> records_;
  std::vector<Allocation*> spare_records_;
  std::vector<Allocation*> freed_since_peak_;
  Bytes bytes_ = 0;
  int64_t sequence_ = 0;
  int64_t step_ = 1;
  Phase phase_ = Phase::kSetup;
  int64_t phase_began_at_ = 0;
  Moment peak_;
};

}  // namespace dryrun
