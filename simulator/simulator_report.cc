// The verdict, and everything that qualifies it.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "simulator/analysis/analysis.h"
#include "simulator/profile.pb.h"
#include "simulator/simulator.h"
#include "tracing/report.h"

namespace dryrun {

Report Simulator::MakeReport(Outcome outcome, const std::string& error) {
  const std::scoped_lock lock(mutex_);
  Report report;
  report.set_format_version(kReportFormatVersion);
  report.set_device(card_.name());
  report.set_simulation_level(options_.level);
  report.set_steps(steps_);
  report.set_outcome(static_cast<Report::Outcome>(outcome));
  report.set_error(error);
  report.set_fits(true);
  if (options_.budget) report.set_budget_bytes(*options_.budget);
  if (options_.level > 0) DescribeMemory(report);

  host_reads_.AddTo(report);
  const int64_t guesses = std::ranges::count_if(report.host_reads(), &HostRead::guessed);
  if (options_.strict && guesses > 0) {
    report.add_violations(
        absl::StrCat("strict mode allows no guessed value; call stacks with one: ", guesses));
  }
  compile_log_.Describe(*report.mutable_compilations());
  if (options_.max_compilations && report.compilations().count() > *options_.max_compilations) {
    report.add_violations(absl::StrFormat("%d compilations, and the limit is %d",
                                          report.compilations().count(),
                                          *options_.max_compilations));
  }

  OperatorCounts& operators = *report.mutable_operators();
  operators.set_launched(launches_);
  operators.set_without_workspace_evidence(launches_without_evidence_);
  for (const std::string& name : absl::btree_set<std::string>(operators_without_evidence_.begin(),
                                                              operators_without_evidence_.end())) {
    operators.add_names_without_workspace_evidence(name);
  }
  DescribeIssues(report);
  for (const auto& [action, target] : diversions_) {
    Diversion& diversion = *report.add_diverted();
    diversion.set_action(action);
    diversion.set_target(target);
  }
  AddNotes(report);
  return report;
}

void Simulator::DescribeMemory(Report& report) {
  // A card that nothing used still has a capacity, even if its settings are broken.
  Device idle(card_, {});
  std::vector<Device*> used;
  for (const auto& device : devices_) {
    if (device != nullptr && device->used()) used.push_back(device.get());
  }
  if (used.empty()) used.push_back(devices_[0] != nullptr ? devices_[0].get() : &idle);
  for (Device* device : used) {
    RankReport& rank = *report.add_ranks();
    rank.set_rank(options_.rank);
    device->Describe(rank);
    const bool recovered =
        options_.oom == OomPolicy::kRaise && report.outcome() != Report::DIED_OF_OUT_OF_MEMORY;
    if (rank.has_out_of_memory() && recovered) {
      report.add_notes(absl::StrCat("The program caught an out-of-memory error, last at ",
                                    rank.out_of_memory().location(), ", and carried on."));
      rank.clear_out_of_memory();
    }
    const bool over_budget = rank.peak_reserved_bytes() > options_.budget.value_or(kUnlimited);
    if (over_budget) {
      report.add_violations(absl::StrFormat("peak reserved memory is %s, and the budget is %s",
                                            FormatBytes(rank.peak_reserved_bytes()),
                                            FormatBytes(report.budget_bytes())));
    }
    rank.set_fits(!over_budget && !rank.has_out_of_memory());
    if (!rank.fits()) report.set_fits(false);
    device->analysis().Describe(options_.budget, rank);
    if (device->allocator().deferred_frees() > 0) {
      notes_.insert(
          "Blocks were shared between streams. When they can be reused depends on timing, which "
          "is estimated.");
    }
  }
}

void Simulator::DescribeIssues(Report& report) const {
  absl::btree_map<std::tuple<std::string, std::string, std::string>, Finding*> by_line;
  for (const auto& [key, tally] : issues_) {
    const auto& [stack, kind, message] = key;
    const std::string location = LocationOf(stack);
    Finding*& finding = by_line[{location, kind, message}];
    if (finding == nullptr) {
      finding = report.add_findings();
      finding->set_kind(kind);
      finding->set_location(location);
      finding->set_message(message);
    }
    finding->set_count(finding->count() + tally.count);
    finding->set_bytes(std::max(finding->bytes(), tally.bytes));
  }
}

void Simulator::AddNotes(Report& report) const {
  for (const std::string& note : notes_) report.add_notes(note);
  if (options_.level == 0) return;
  if (report.ranks(0).peak_reserved_bytes() == 0 && !report.ranks(0).has_out_of_memory()) {
    report.add_notes(absl::StrCat("Warning: the program put nothing on the virtual ",
                                  card_.profile().device_type(), " device."));
  }
  if (steps_ < 2) {
    report.add_notes(
        absl::StrCat("Warning: fewer than two optimizer steps ran (", steps_,
                     "). Training usually peaks in the second, once the optimizer has its state."));
  }
  if (launches_without_evidence_ > 0) {
    report.add_notes(absl::StrFormat(
        "%d of %d operator launches have no workspace evidence; their scratch memory may be more "
        "than was counted.",
        launches_without_evidence_, launches_));
  }
  for (const std::string& caveat : card_.profile().caveat()) report.add_notes(caveat);
}

}  // namespace dryrun
