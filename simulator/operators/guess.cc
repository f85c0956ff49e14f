#include "simulator/operators/guess.h"

#include <algorithm>
#include <cmath>

namespace dryrun {
namespace {

// x != x and |x| == inf are how frameworks spell isnan and isinf.
std::optional<bool> GuessEquality(const GuessFacts& facts) {
  if (facts.compared_with && !std::isfinite(*facts.compared_with)) return false;
  return facts.compared_with_itself ? std::optional(true) : std::nullopt;
}

// A comparison with a huge number looks for overflow, and finds none.
std::optional<bool> GuessIsAbove(const GuessFacts& facts) {
  constexpr double kHuge = 1e4;
  const double bound = facts.compared_with.value_or(0);
  return facts.floating && std::abs(bound) >= kHuge ? std::optional(bound < 0) : std::nullopt;
}

std::optional<double> Matches(std::optional<bool> guess, bool wanted) {
  return guess ? std::optional<double>(*guess == wanted) : std::nullopt;
}

}  // namespace

std::optional<double> GuessValue(GuessRule rule, const GuessFacts& facts) {
  // An absent mask counts as all true, which plans for the most memory.
  const double element = facts.uniform.value_or(1);
  const double reduced = static_cast<double>(facts.elements) /
                         static_cast<double>(std::max<int64_t>(facts.result_elements, 1));
  const bool is_filler = facts.floating && !facts.uniform;
  switch (rule) {
    case GuessRule::kNeverTrue:
    case GuessRule::kOverflowCheck:
      return 0;
    case GuessRule::kEqual:
    case GuessRule::kNotEqual:
      return Matches(GuessEquality(facts), rule == GuessRule::kEqual);
    case GuessRule::kAbove:
    case GuessRule::kBelow:
      return Matches(GuessIsAbove(facts), rule == GuessRule::kAbove);
    case GuessRule::kAny:
    case GuessRule::kAll:
      return element != 0;
    case GuessRule::kCount:
      return element != 0 ? reduced : 0;
    case GuessRule::kSum:
      return is_filler ? std::nullopt : std::optional(element * reduced);
    case GuessRule::kLargest:
    case GuessRule::kSmallest:
      if (!is_filler || facts.result_elements > 1) return facts.uniform;
      // Programs divide by the difference between the extremes.
      return rule == GuessRule::kLargest ? 1 : 0.25;
    case GuessRule::kMean:
      return facts.uniform;
    default:
      return std::nullopt;
  }
}

}  // namespace dryrun
