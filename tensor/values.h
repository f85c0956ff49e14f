// What is known of a tensor's contents, and what stands in for the rest. C++ tensors and framework
// adapters share these rules.
//
// Small results are computed on the host; weights and activations never are. A guess is made once,
// where the data is missing, and ordinary arithmetic carries it, so that guesses agree with each
// other. They describe a healthy run: finite losses, no overflow, no early end of sequence.
#pragma once

#include <cstdint>

namespace dryrun {

// Ordered: a result is no better known than its worst input.
enum class Knowledge : uint8_t {
  kExact,    // made from constants, host data or other exact tensors
  kGuessed,  // depends on data that was never computed
  kAbsent,   // too large to keep; a read gives filler, as a guess
};

// The largest results that are computed, in elements. Masks, token ids and expert routing decide
// shapes and branches, so they may be far larger than floating-point results.
inline constexpr int64_t kLargestKnownFloats = int64_t{1} << 16;
inline constexpr int64_t kLargestKnownIndices = int64_t{1} << 23;
inline constexpr int64_t kLargestKnownMask = int64_t{1} << 22;
// Floating-point results of absent data get a guess only up to this size: losses and norms.
inline constexpr int64_t kLargestGuessedFloats = 16;

// Plausible as a loss, a norm, a probability and a divisor.
inline constexpr double kTypicalValue = 0.75;

// Filler for element `index`: starts at the typical value and spreads over [0.25, 1) without ties.
constexpr double FillerValue(int64_t index) {
  constexpr double kGoldenFraction = 0.6180339887498949;
  const double position = 2.0 / 3 + static_cast<double>(index) * kGoldenFraction;
  return 0.25 + 0.75 * (position - static_cast<double>(static_cast<int64_t>(position)));
}

// The `draw`th guessed choice among `choices`. Consecutive draws cover all choices evenly, as
// expert routing should, and start away from both ends, where vocabularies keep their stop tokens.
constexpr int64_t GuessedIndex(int64_t draw, int64_t choices) {
  return (choices * 382 / 1000 + draw) % choices;
}

}  // namespace dryrun
