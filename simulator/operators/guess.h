// What a healthy run would give where the data was never computed. PyTorch, MindSpore and C++
// tensors all guess through this; an operator's record names its rule.
#pragma once

#include <cstdint>
#include <optional>

namespace dryrun {

// Numbered as OperatorRecord::Guess.
enum class GuessRule : uint8_t {
  kNone,
  kNeverTrue,  // isnan, isinf
  kEqual,
  kNotEqual,
  kChoice,  // indices along a dimension, from GuessedIndex
  kAbove,
  kBelow,
  kAny,
  kAll,
  kSum,
  kCount,  // of the elements that are not zero
  kLargest,
  kSmallest,
  kMean,
  kOverflowCheck,
};

// What is known of a call's first input, and of what it is compared with.
struct GuessFacts {
  bool floating = false;
  int64_t elements = 1;
  int64_t result_elements = 1;
  // The value of every element, if they have one.
  std::optional<double> uniform;
  std::optional<double> compared_with;
  bool compared_with_itself = false;
};

// The value of every element of the result. With none, the result is filler, and a mask is true.
std::optional<double> GuessValue(GuessRule rule, const GuessFacts& facts);

// An extreme that comes with its indices is a choice.
constexpr GuessRule WithIndices(GuessRule rule) {
  return rule == GuessRule::kLargest || rule == GuessRule::kSmallest ? GuessRule::kChoice : rule;
}

}  // namespace dryrun
