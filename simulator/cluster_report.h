// One report for a cluster, from those of its simulated ranks, and for a job, from its processes'.
#pragma once

#include <string>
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

struct ProcessOutcome {
  // It may be a cluster's.
  Report report;
  std::string name;
  // In seconds, on a clock that all the processes share.
  double started = 0;
  double ended = 0;
};

// The job's verdict. Processes that are alive at once on one card add their needs. `error` is the
// command's own failure, if any, which counts unless a process explains it. Requires a process.
Report MergeProcesses(const std::vector<ProcessOutcome>& processes, const std::string& error);

}  // namespace dryrun
