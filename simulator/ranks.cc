#include "simulator/ranks.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace dryrun {

absl::StatusOr<std::vector<int>> ParseRanks(absl::string_view text, int cards) {
  const std::string list = text == "all" ? absl::StrCat("0-", cards - 1) : std::string(text);
  std::set<int> ranks;
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    const size_t dash = item.find('-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(item.substr(0, dash), &first) ||
        !absl::SimpleAtoi(dash == absl::string_view::npos ? item : item.substr(dash + 1), &last) ||
        last < first) {
      return absl::InvalidArgumentError(
          absl::StrCat("ranks must be a list such as 0,8-11, or all, not '", text, "'"));
    }
    if (last >= cards) {
      return absl::InvalidArgumentError(
          absl::StrCat("there is no rank ", last, ": the cards are numbered 0 to ", cards - 1));
    }
    for (int rank = first; rank <= last; ++rank) {
      ranks.insert(rank);
      if (std::cmp_greater(ranks.size(), kMaxSimulatedRanks)) {
        return absl::InvalidArgumentError(absl::StrCat(
            "at most ", kMaxSimulatedRanks, " ranks can be simulated, because each is a process"));
      }
    }
  }
  return std::vector<int>(ranks.begin(), ranks.end());
}

std::string FormatRanks(const std::vector<int>& ranks) {
  constexpr size_t kShortestStridedRun = 5;
  std::string text;
  for (size_t first = 0; first < ranks.size(); ++first) {
    absl::StrAppend(&text, first == 0 ? "" : ",", ranks[first]);
    if (first + 1 == ranks.size()) break;
    const int stride = ranks[first + 1] - ranks[first];
    size_t last = first + 1;
    while (last + 1 < ranks.size() && ranks[last + 1] - ranks[last] == stride) ++last;
    if (stride == 1) {
      absl::StrAppend(&text, "-", ranks[last]);
      first = last;
    } else if (last - first + 1 >= kShortestStridedRun) {
      absl::StrAppend(&text, ",", ranks[first + 1], ",...,", ranks[last]);
      first = last;
    }
  }
  return text;
}

StandIns::StandIns(int cards, std::vector<int> simulated)
    : cards_(cards), simulated_(std::move(simulated)) {
  const auto count = static_cast<int>(simulated_.size());
  if (count < 2 || cards_ % (simulated_[1] * count) != 0) return;
  for (int place = 0; place < count; ++place) {
    if (simulated_[place] != place * simulated_[1]) return;
  }
  stride_ = simulated_[1];
}

int StandIns::For(int rank) const {
  if (stride_ > 0) return simulated_[rank / stride_ % simulated_.size()];
  const auto next = std::ranges::upper_bound(simulated_, rank);
  return next == simulated_.begin() ? *next : *std::prev(next);
}

std::vector<int> StandIns::RepresentedBy(int simulated_rank) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < cards_; ++rank) {
    if (For(rank) == simulated_rank) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace dryrun
