#include "simulator/evidence_log.h"

#include <algorithm>

#include "absl/container/btree_map.h"
#include "absl/strings/str_format.h"
#include "tracing/report.pb.h"
#include "tracing/verdict.h"

namespace dryrun {

void EvidenceLog::Record(const Kernel& kernel, Bytes allocated, StackId stack) {
  const bool unknown = !kernel.has_workspace_evidence;
  const Evidence evidence =
      unknown ? Evidence::kUnknown : std::min(kernel.evidence, Evidence::kExtrapolated);
  ++launches_[static_cast<size_t>(evidence)];
  if (evidence < Evidence::kExtrapolated) return;
  Doubt& doubt = doubts_[kernel.operation.name];
  doubt.ever_unknown |= unknown;
  const Bytes reach = allocated + std::max(kernel.tensor_bytes, kernel.workspace);
  if (reach > doubt.reach) doubt = {reach, kernel.tensor_bytes, stack, unknown, doubt.ever_unknown};
}

void EvidenceLog::AddTo(Report& report) const {
  const auto [exact, read, extrapolated, unknown] = launches_;
  OperatorCounts& counts = *report.mutable_operators();
  counts.set_launched(exact + read + extrapolated + unknown);
  counts.set_exact(exact);
  counts.set_read_from_source(read);
  counts.set_extrapolated(extrapolated);
  counts.set_without_workspace_evidence(unknown);
  Bytes peak = 0;
  for (const RankReport& rank : report.ranks()) peak = std::max(peak, rank.peak_allocated_bytes());
  for (const auto& [name, doubt] :
       absl::btree_map<std::string, Doubt>(doubts_.begin(), doubts_.end())) {
    if (doubt.ever_unknown) counts.add_names_without_workspace_evidence(name);
    // Below a hundredth of the peak, it could change little.
    if (peak == 0 || doubt.reach < peak || doubt.tensor_bytes < peak / 100) continue;
    DoubtfulOperator& row = *counts.add_near_peak();
    row.set_name(name);
    row.set_location(LocationOf(doubt.stack));
    row.set_tensor_bytes(doubt.tensor_bytes);
    row.set_unknown(doubt.unknown);
  }
  std::ranges::sort(*counts.mutable_near_peak(), {}, [](const DoubtfulOperator& row) {
    return std::tuple(!row.unknown(), -row.tensor_bytes(), row.name());
  });
  if (report.ranks().empty() || extrapolated + unknown == 0) return;
  AddNote("no_workspace_evidence", Note::INFO,
          absl::StrFormat("Of %d operator launches, the scratch memory of %d is exact, of %d read "
                          "from source and of %d extrapolated; %d have no workspace evidence.",
                          counts.launched(), exact, read, extrapolated, unknown),
          report);
}

}  // namespace dryrun
