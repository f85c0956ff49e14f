// Compares the reports of two versions of a job, for a pull request.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "tracing/bytes.h"
#include "tracing/report.pb.h"

namespace dryrun {

struct DiffLimits {
  // How much peak allocated or peak reserved memory may grow: the sum of these two.
  Bytes bytes = 0;
  double percent = 0;
  std::optional<int64_t> new_compilations;
};

struct Diff {
  std::string markdown;
  // 0 within the limits; 1 the new run ended early; 3 it passed a limit, or no longer fits.
  int exit_status = 0;
};

// Each report's worst rank stands for it. Fails if their figures cannot be compared.
absl::StatusOr<Diff> Compare(const Report& before, const Report& after, const DiffLimits& limits);

}  // namespace dryrun
