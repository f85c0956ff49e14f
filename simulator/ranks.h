// Sets of ranks: their spelling, and which simulated rank stands for which of the others.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace dryrun {

inline constexpr int kMaxCards = 1 << 17;
// Each simulated rank is a process.
inline constexpr int kMaxSimulatedRanks = 64;

// Reads "0,8-11" or "all". The result is ascending and has no repeats.
absl::StatusOr<std::vector<int>> ParseRanks(absl::string_view text, int cards);

// "0-7,16", or "1,5,...,61" for a long run with a stride.
std::string FormatRanks(const std::vector<int>& ranks);

// Simulated ranks at even distances from rank 0 are one axis of a mesh, such as a pipeline's
// stages, and each stands for the ranks that share its place on that axis. Otherwise each stands
// for the ranks up to the next one.
class StandIns {
 public:
  // Requires that `simulated` is ascending and not empty.
  StandIns(int cards, std::vector<int> simulated);

  int For(int rank) const;
  std::vector<int> RepresentedBy(int simulated_rank) const;

 private:
  int cards_;
  std::vector<int> simulated_;
  // 0 unless the simulated ranks are an axis.
  int stride_ = 0;
};

}  // namespace dryrun
