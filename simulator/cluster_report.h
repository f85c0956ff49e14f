// One report for a cluster, from those of its simulated ranks.
#pragma once

#include <vector>

#include "tracing/report.pb.h"

namespace dryrun {

struct RankOutcome {
  int rank = 0;
  // A rank that ran only to give others its values has no say in the verdict, unless it failed.
  bool reported = true;
  Report report;
};

// `outcomes` are in the order in which the ranks ended, so that the first failure is the cause of
// any others. Requires a reported one.
Report MergeReports(const std::vector<RankOutcome>& outcomes, int cards);

}  // namespace dryrun
