// Where one card's time went in its last step, and how much of the model's work that step did.
// Not thread-safe.
#pragma once

#include <cstdint>
#include <vector>

#include "simulator/card.h"
#include "simulator/ledger.h"

namespace dryrun {

class RankReport;

class StepClock {
 public:
  using SpanId = int64_t;

  SpanId Add(Activity activity, Seconds start, Seconds end);
  // Does nothing once the span's step is over.
  void Postpone(SpanId span, Seconds delay);
  void CountWork(const Kernel& kernel, Phase phase);
  // Ranks that add up activations right after an embedding work on the same tokens.
  void OnReduction(int ranks, Bytes bytes);
  // For a framework that knows better. It holds for every step, and for all cards together.
  void set_job_tokens(int64_t tokens) { job_tokens_ = tokens; }

  Seconds step_began_at() const { return current_.began_at; }
  void CompleteStep(Seconds now);
  // Requires a completed step.
  void Describe(const Card& card, RankReport& rank) const;

 private:
  struct Span {
    Activity activity;
    Seconds start;
    Seconds end;
  };

  struct Step {
    Seconds began_at = 0;
    std::vector<Span> spans;
    // It had too many spans to keep.
    bool overflowed = false;
    double forward_multiply_adds = 0;
    double multiply_adds = 0;
    // The total for each shape of table.
    std::vector<Lookup> lookups;
  };

  Step current_;
  Step last_;
  SpanId first_span_ = 0;
  // Of the latest lookup, until a reduction or a backward pass follows it.
  int64_t fresh_tokens_ = 0;
  int ranks_sharing_tokens_ = 1;
  int64_t job_tokens_ = 0;
};

}  // namespace dryrun
