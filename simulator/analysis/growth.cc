#include "simulator/analysis/growth.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/container/btree_map.h"
#include "tracing/report.pb.h"

namespace dryrun {

void GrowthDetector::Change(const Allocation& allocation, int64_t sign) {
  const auto stack = static_cast<size_t>(allocation.site.stack);
  if (stack >= trends_.size()) trends_.resize(stack + 1, {.first_step = steps_});
  trends_[stack].now.bytes += sign * allocation.size;
  trends_[stack].now.blocks += sign;
}

void GrowthDetector::CompleteStep() {
  ++steps_;
  for (Trend& trend : trends_) {
    const Bytes before = trend.at_last_step.bytes;
    // What the first step leaves behind is no rise, because it includes the set-up.
    if (steps_ == 1 || trend.now.bytes == 0 || trend.now.bytes < before) {
      trend = {.now = trend.now, .at_start = trend.now, .first_step = steps_};
    } else if (trend.now.bytes > before) {
      ++trend.rises;
      trend.last_rise = steps_;
    }
    trend.at_last_step = trend.now;
  }
}

void GrowthDetector::RestartSteps() {
  steps_ = 0;
  for (Trend& trend : trends_) trend = {.now = trend.now};
}

bool GrowthDetector::Grows(const Trend& trend) const {
  // One tensor that gets larger may be a longer batch by chance, so it needs more evidence than
  // tensors that pile up.
  constexpr int kRisesOfAPile = 2;
  constexpr int kRisesOfOneTensor = 4;
  constexpr int kWarmUpSteps = 3;
  const bool piles_up = trend.at_last_step.blocks > trend.at_start.blocks;
  // With two optimizers a leak shows at every other step. A buffer that is emptied now and then
  // rises in fewer.
  const bool rises_often = 2 * trend.rises >= steps_ - kWarmUpSteps;
  const bool still_rises = trend.last_rise >= steps_ - 1;
  return trend.rises >= (piles_up ? kRisesOfAPile : kRisesOfOneTensor) && rises_often &&
         still_rises;
}

void GrowthDetector::Describe(RankReport& rank) const {
  absl::btree_map<std::string, Growth*> by_line;
  for (size_t stack = 0; stack < trends_.size(); ++stack) {
    const Trend& trend = trends_[stack];
    if (!Grows(trend) || expected_.contains(static_cast<StackId>(stack))) continue;
    const std::string location = LocationOf(static_cast<StackId>(stack));
    Growth*& growth = by_line[location];
    if (growth == nullptr) growth = rank.add_growth();
    growth->set_location(location);
    growth->set_held_bytes(growth->held_bytes() + trend.at_last_step.bytes);
    growth->set_bytes_per_step(growth->bytes_per_step() +
                               (trend.at_last_step.bytes - trend.at_start.bytes) /
                                   (trend.last_rise - trend.first_step));
  }
  std::ranges::sort(*rank.mutable_growth(), {}, [](const Growth& growth) {
    return std::pair(-growth.bytes_per_step(), growth.location());
  });
}

}  // namespace dryrun
