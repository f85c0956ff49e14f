// The verdict, and everything that qualifies it.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "simulator/analysis/analysis.h"
#include "simulator/profile.pb.h"
#include "simulator/simulator.h"
#include "tracing/report.h"
#include "tracing/verdict.h"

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
  report.set_step_kind(static_cast<Report::StepKind>(step_kind_));
  report.set_inference(!trained_);
  report.set_device_type(card_.profile().device_type());
  report.set_transfer(options_.transfer);
  if (options_.budget) report.set_budget_bytes(*options_.budget);
  if (options_.margin) report.set_margin_bytes(*options_.margin);
  if (options_.max_compilations) report.set_max_compilations(*options_.max_compilations);
  report.set_stack(card_.profile().software().name());
  report.set_fail_on_findings(options_.fail_on_findings);
  report.set_strict(options_.strict);
  if (options_.level > 0) DescribeMemory(report);
  host_reads_.AddTo(report);
  compile_log_.Describe(*report.mutable_compilations());
  DescribeInputs(report);
  DescribeIssues(report);
  for (const auto& [action, target] : diversions_) {
    Diversion& diversion = *report.add_diverted();
    diversion.set_action(action);
    diversion.set_target(target);
  }
  AddNotes(report);
  evidence_.AddTo(report);
  Judge(report);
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
    if (device->recovered() && report.outcome() != Report::DIED_OF_OUT_OF_MEMORY) {
      dryrun::AddNote("caught_out_of_memory", Note::WARNING,
                      absl::StrCat("The program caught an out-of-memory error, last at ",
                                   rank.out_of_memory().location(), ", and carried on."),
                      report);
      rank.clear_out_of_memory();
    }
    device->analysis().Describe(report, rank);
    if (device->allocator().deferred_frees() > 0) {
      dryrun::AddNote("shared_between_streams", Note::CAVEAT,
                      "Blocks were shared between streams. When they can be reused depends on "
                      "timing, which is estimated.",
                      report);
    }
  }
}

void Simulator::DescribeInputs(Report& report) const {
  for (const auto& [module, tally] : inputs_) {
    ModuleInputs& inputs = *report.add_inputs();
    inputs.set_module(module);
    inputs.set_calls(tally.calls);
    inputs.set_smallest(tally.smallest.second);
    inputs.set_largest(tally.largest.second);
  }
  std::ranges::sort(*report.mutable_inputs(), {}, [](const ModuleInputs& inputs) {
    return std::pair(-inputs.calls(), inputs.module());
  });
  const auto varied = std::ranges::find_if(report.inputs(), [](const ModuleInputs& inputs) {
    return inputs.smallest() != inputs.largest();
  });
  if (varied == report.inputs().end()) return;
  dryrun::AddNote("inputs_varied", Note::WARNING,
                  absl::StrFormat("the inputs of %s varied in shape, up to %s. A larger one than "
                                  "this run saw needs more memory.",
                                  varied->module(), varied->largest()),
                  report);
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
      finding->set_refused(tally.refused);
    }
    finding->set_count(finding->count() + tally.count);
    finding->set_bytes(std::max(finding->bytes(), tally.bytes));
  }
}

void Simulator::AddNotes(Report& report) const {
  const auto add = [&report](absl::string_view code, Note::Severity severity,
                             absl::string_view text) {
    dryrun::AddNote(code, severity, text, report);
  };
  for (const auto& [text, kind] : notes_) {
    add(kind.first, static_cast<Note::Severity>(kind.second), text);
  }
  const auto is_used = [](const auto& device) { return device != nullptr && device->used(); };
  if (std::ranges::none_of(devices_, is_used) && (options_.level > 0 || launches_ == 0)) {
    add(kNothingOnCardNote, Note::WARNING,
        absl::StrCat("the program put nothing on the virtual ", card_.profile().device_type(),
                     " device."));
  }
  if (options_.level == 0) return;
  if (trained_ && steps_ < 2) {
    add(kFewStepsNote, Note::WARNING,
        absl::StrCat("fewer than two optimizer steps ran (", steps_,
                     "). Training usually peaks in the second, once the optimizer has its state."));
  }
  for (const std::string& caveat : card_.profile().caveat()) add("profile", Note::INFO, caveat);
}

}  // namespace dryrun
