#include "simulator/analysis/step_clock.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "simulator/profile.pb.h"
#include "tracing/report.pb.h"

namespace dryrun {
namespace {

// 24 MB. A program with no steps would otherwise keep a span for each kernel.
constexpr size_t kMostSpans = 1'000'000;
// No model is narrower, and losses and counts are.
constexpr Bytes kLeastActivationBytes = 16;
constexpr size_t kMostTables = 64;

// Tables of relative positions are narrower, and those of absolute ones are read less or smaller.
Lookup VocabularyAmong(const std::vector<Lookup>& lookups) {
  const auto found = std::ranges::max_element(lookups, {}, [](const Lookup& each) {
    return std::tuple(each.table_width, each.tokens, each.table_rows);
  });
  return found == lookups.end() ? Lookup{} : *found;
}

}  // namespace

StepClock::SpanId StepClock::Add(Activity activity, Seconds start, Seconds end) {
  std::vector<Span>& spans = current_.spans;
  if (activity == Activity::kComputing && !spans.empty() && spans.back().activity == activity &&
      spans.back().end == start) {
    spans.back().end = end;
  } else if (spans.size() < kMostSpans) {
    spans.push_back({activity, start, end});
  } else {
    current_.overflowed = true;
  }
  return first_span_ + std::ssize(spans) - 1;
}

void StepClock::Postpone(SpanId span, Seconds delay) {
  if (span < first_span_) return;
  current_.spans[span - first_span_].start += delay;
  current_.spans[span - first_span_].end += delay;
}

void StepClock::CountWork(const Kernel& kernel, Phase phase) {
  if (phase == Phase::kOptimizer) return;
  current_.multiply_adds += kernel.multiply_adds;
  if (phase == Phase::kBackward) {
    fresh_tokens_ = 0;
    return;
  }
  current_.forward_multiply_adds += kernel.multiply_adds;
  const Lookup& lookup = kernel.lookup;
  if (lookup.table_rows == 0) return;
  auto total = std::ranges::find_if(current_.lookups, [&lookup](const Lookup& other) {
    return other.table_rows == lookup.table_rows && other.table_width == lookup.table_width;
  });
  if (total != current_.lookups.end()) {
    total->tokens += lookup.tokens;
  } else if (current_.lookups.size() < kMostTables) {
    current_.lookups.push_back(lookup);
  }
  if (VocabularyAmong(current_.lookups).table_rows == lookup.table_rows) {
    fresh_tokens_ = lookup.tokens;
  }
}

void StepClock::OnReduction(int ranks, Bytes bytes) {
  if (fresh_tokens_ == 0 || bytes < fresh_tokens_ * kLeastActivationBytes) return;
  ranks_sharing_tokens_ = ranks;
  fresh_tokens_ = 0;
}

void StepClock::CompleteStep(Seconds now) {
  first_span_ += std::ssize(current_.spans);
  last_ = std::exchange(current_, {.began_at = now});
}

void StepClock::Describe(const Card& card, RankReport& rank) const {
  const Seconds began = last_.began_at;
  const Seconds ended = current_.began_at;
  rank.set_estimated_step_seconds(ended - began);
  StepTime& step = *rank.mutable_step();
  // A backward pass has twice the products of its forward pass. Any more are recomputation.
  step.set_model_flops(2 * std::min(last_.multiply_adds, 3 * last_.forward_multiply_adds));
  step.set_peak_flops_per_second(1e12 * card.profile().performance().half_tflops());
  step.set_tokens(static_cast<double>(VocabularyAmong(last_.lookups).tokens) /
                  ranks_sharing_tokens_);
  step.set_job_tokens(job_tokens_);
  step.set_cards(1);
  step.set_error(card.profile().performance().error());
  if (last_.overflowed) return;

  std::vector<Span> spans = last_.spans;
  std::ranges::sort(spans, {}, &Span::start);
  // How long an activity, or one before it, goes on.
  const auto covered = [&](Activity last) {
    Seconds total = 0;
    Seconds reached = began;
    for (const Span& span : spans) {
      const Seconds end = std::min(span.end, ended);
      if (span.activity > last || end <= reached) continue;
      total += end - std::clamp(span.start, reached, end);
      reached = end;
    }
    return total;
  };
  const std::array totals = {covered(Activity::kComputing), covered(Activity::kCopying),
                             covered(Activity::kCommunicating),
                             covered(Activity::kWaitingForRanks)};
  step.set_compute_seconds(totals[0]);
  step.set_copy_seconds(totals[1] - totals[0]);
  step.set_communication_seconds(totals[2] - totals[1]);
  step.set_bubble_seconds(totals[3] - totals[2]);
  step.set_host_seconds(ended - began - totals[3]);
}

}  // namespace dryrun
