// MergeProcesses: one verdict from all the processes of a job.
#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "simulator/cluster_report.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

using google::protobuf::RepeatedPtrField;
using Processes = std::vector<const ProcessOutcome*>;

// One process on one card.
struct Tenant {
  const ProcessOutcome* process;
  const RankReport* rank;
};

// Appends the rows of `from`, except that `add` joins one to an earlier row with the same key.
template <typename Row, typename Key, typename Add>
void Unite(const RepeatedPtrField<Row>& from, RepeatedPtrField<Row>& into, Key key, Add add) {
  std::multimap<std::string, int> earlier;
  for (int index = 0; index < into.size(); ++index) earlier.emplace(key(into[index]), index);
  for (const Row& row : from) {
    if (const auto same = earlier.extract(key(row))) {
      add(row, into[same.mapped()]);
    } else {
      *into.Add() = row;
    }
  }
}

void AddHolders(const RepeatedPtrField<Holder>& from, RepeatedPtrField<Holder>& into) {
  Unite(
      from, into, [](const Holder& row) { return row.name(); },
      [](const Holder& row, Holder& sum) { sum.set_bytes(sum.bytes() + row.bytes()); });
  std::ranges::sort(into, {},
                    [](const Holder& row) { return std::pair(-row.bytes(), row.name()); });
}

void AddPeak(const Peak& peak, Peak& sum) {
  sum.set_parameter_bytes(sum.parameter_bytes() + peak.parameter_bytes());
  sum.set_gradient_bytes(sum.gradient_bytes() + peak.gradient_bytes());
  sum.set_optimizer_state_bytes(sum.optimizer_state_bytes() + peak.optimizer_state_bytes());
  sum.set_activation_bytes(sum.activation_bytes() + peak.activation_bytes());
  sum.set_temporary_bytes(sum.temporary_bytes() + peak.temporary_bytes());
  sum.set_kv_cache_bytes(sum.kv_cache_bytes() + peak.kv_cache_bytes());
  sum.set_fragmentation_bytes(sum.fragmentation_bytes() + peak.fragmentation_bytes());
  sum.set_runtime_overhead_bytes(sum.runtime_overhead_bytes() + peak.runtime_overhead_bytes());
  AddHolders(peak.modules(), *sum.mutable_modules());
  AddHolders(peak.lines(), *sum.mutable_lines());
}

void AddTenant(const RankReport& rank, RankReport& sum) {
  sum.set_peak_allocated_bytes(sum.peak_allocated_bytes() + rank.peak_allocated_bytes());
  sum.set_peak_reserved_bytes(sum.peak_reserved_bytes() + rank.peak_reserved_bytes());
  sum.set_outside_allocator_bytes(sum.outside_allocator_bytes() + rank.outside_allocator_bytes());
  sum.set_headroom_bytes(sum.capacity_bytes() - Need(sum));
  sum.set_allocation_retries(sum.allocation_retries() + rank.allocation_retries());
  sum.set_offloaded_host_bytes(sum.offloaded_host_bytes() + rank.offloaded_host_bytes());
  AddPeak(rank.peak(), *sum.mutable_peak());
  sum.mutable_growth()->MergeFrom(rank.growth());
  sum.mutable_groups()->MergeFrom(rank.groups());
  if (!sum.has_out_of_memory() && rank.has_out_of_memory()) {
    *sum.mutable_out_of_memory() = rank.out_of_memory();
  }
  // It was worked out for one process alone on the card.
  sum.clear_advice();
}

// The card is at its fullest just after some process has started.
void AddCard(std::vector<Tenant> tenants, Report& job) {
  std::ranges::sort(tenants, {}, [](const Tenant& tenant) {
    return std::pair(-Need(*tenant.rank), tenant.process->started);
  });
  const auto badness = [](const RankReport& rank) {
    return std::pair(rank.has_out_of_memory(), Need(rank));
  };
  RankReport& worst = *job.add_ranks();
  std::vector<std::string> worst_names;
  for (const Tenant& newest : tenants) {
    const double now = newest.process->started;
    RankReport sum;
    std::vector<std::string> names;
    for (const auto& [process, rank] : tenants) {
      if (process != newest.process && (now < process->started || now >= process->ended)) continue;
      if (names.empty()) {
        sum = *rank;
      } else {
        AddTenant(*rank, sum);
      }
      names.push_back(process->name);
    }
    if (!worst_names.empty() && badness(sum) <= badness(worst)) continue;
    worst = std::move(sum);
    worst_names = std::move(names);
  }
  for (const Tenant& tenant : tenants) {
    if (worst.stands_for().empty()) worst.set_stands_for(tenant.rank->stands_for());
  }
  if (worst_names.size() < 2) return;
  const std::set<std::string> distinct(worst_names.begin(), worst_names.end());
  AddNote("shared_card", Note::CAVEAT,
          absl::StrCat(worst_names.size(), " processes used one card at once (",
                       absl::StrJoin(distinct, ", "),
                       "). Their peaks are added, which is an upper bound."),
          job);
}

void AddCards(const Processes& users, Report& job) {
  std::map<std::pair<int, int>, std::vector<Tenant>> cards;
  for (const ProcessOutcome* process : users) {
    for (const RankReport& rank : process->report.ranks()) {
      std::vector<Tenant>& tenants = cards[{rank.rank(), rank.device_index()}];
      tenants.push_back({process, &rank});
    }
  }
  for (auto& [card, tenants] : cards) AddCard(std::move(tenants), job);
}

void AddCompilationGroups(const RepeatedPtrField<CompilationGroup>& from,
                          RepeatedPtrField<CompilationGroup>& into) {
  Unite(
      from, into, [](const CompilationGroup& row) { return row.name(); },
      [](const CompilationGroup& row, CompilationGroup& sum) {
        sum.set_count(sum.count() + row.count());
        sum.set_cache_hits(sum.cache_hits() + row.cache_hits());
      });
}

void AddCompilations(const Compilations& more, Compilations& sum) {
  const bool had_some = sum.count() > 0;
  sum.set_count(sum.count() + more.count());
  sum.set_cache_hits(sum.cache_hits() + more.cache_hits());
  sum.set_count_with_buckets(sum.count_with_buckets() + more.count_with_buckets());
  AddCompilationGroups(more.by_operator(), *sum.mutable_by_operator());
  AddCompilationGroups(more.by_line(), *sum.mutable_by_line());
  AddCompilationGroups(more.by_step(), *sum.mutable_by_step());
  sum.mutable_storms()->MergeFrom(more.storms());
  sum.mutable_graphs()->MergeFrom(more.graphs());
  if (!had_some) return;
  for (auto* groups : {sum.mutable_by_operator(), sum.mutable_by_line()}) {
    std::ranges::sort(*groups, {}, [](const CompilationGroup& group) {
      return std::pair(-group.count(), group.name());
    });
  }
}

// Those of the rank that compiles most, over all its processes.
Compilations MostCompilations(const std::vector<ProcessOutcome>& processes) {
  std::map<int, Compilations> by_rank;
  for (const ProcessOutcome& process : processes) {
    std::set<int> ranks;
    for (const RankReport& rank : process.report.ranks()) ranks.insert(rank.rank());
    if (ranks.empty()) ranks.insert(0);
    for (const int rank : ranks) AddCompilations(process.report.compilations(), by_rank[rank]);
  }
  return std::ranges::max_element(by_rank, {},
                                  [](const auto& entry) {
                                    return std::pair(entry.second.count(),
                                                     entry.second.graphs_size());
                                  })
      ->second;
}

void AddOperators(const OperatorCounts& more, OperatorCounts& sum) {
  sum.set_launched(sum.launched() + more.launched());
  sum.set_without_workspace_evidence(sum.without_workspace_evidence() +
                                     more.without_workspace_evidence());
  sum.set_exact(sum.exact() + more.exact());
  sum.set_read_from_source(sum.read_from_source() + more.read_from_source());
  sum.set_extrapolated(sum.extrapolated() + more.extrapolated());
  Unite(
      more.near_peak(), *sum.mutable_near_peak(),
      [](const DoubtfulOperator& row) { return row.name(); },
      [](const DoubtfulOperator&, DoubtfulOperator&) {});
  Unite(
      more.names_without_workspace_evidence(), *sum.mutable_names_without_workspace_evidence(),
      [](const std::string& name) { return name; }, [](const std::string&, std::string&) {});
}

void AddRows(const Report& report, Report& job) {
  Unite(
      report.host_reads(), *job.mutable_host_reads(),
      [](const HostRead& row) {
        return absl::StrCat(row.location(), row.operation(), row.guessed());
      },
      [](const HostRead& row, HostRead& sum) { sum.set_count(sum.count() + row.count()); });
  Unite(
      report.findings(), *job.mutable_findings(),
      [](const Finding& row) { return row.location() + row.message(); },
      [](const Finding& row, Finding& sum) {
        sum.set_count(sum.count() + row.count());
        sum.set_bytes(std::max(sum.bytes(), row.bytes()));
      });
  Unite(
      report.diverted(), *job.mutable_diverted(),
      [](const Diversion& row) { return row.action() + row.target(); },
      [](const Diversion&, Diversion&) {});
  Unite(
      report.inputs(), *job.mutable_inputs(),
      [](const ModuleInputs& row) { return row.module() + row.smallest() + row.largest(); },
      [](const ModuleInputs& row, ModuleInputs& sum) { sum.set_calls(sum.calls() + row.calls()); });
  AddOperators(report.operators(), *job.mutable_operators());
}

// The worst ending counts, and of two alike the earlier, which is the likelier cause of the other.
void SetJobOutcome(const std::vector<ProcessOutcome>& processes, const std::string& error,
                   Report& job) {
  const ProcessOutcome& worst =
      *std::ranges::min_element(processes, {}, [](const ProcessOutcome& process) {
        return std::pair(-process.report.outcome(), process.ended);
      });
  job.set_outcome(worst.report.outcome());
  job.set_error(processes.size() == 1 || worst.report.error().empty()
                    ? worst.report.error()
                    : absl::StrCat(worst.name, ": ", worst.report.error()));
  if (error.empty() || job.outcome() >= Report::INTERRUPTED) return;
  job.set_outcome(Report::FAILED);
  job.set_error(error);
}

}  // namespace

Report MergeProcesses(const std::vector<ProcessOutcome>& processes, const std::string& error) {
  Processes users;
  for (const ProcessOutcome& process : processes) {
    if (UsedCard(process.report)) users.push_back(&process);
  }
  const bool nothing_ran = users.empty();
  if (nothing_ran) users.push_back(processes.data());
  // What has no rule below is from the process that was stopped, or else that took most steps.
  Report job = (*std::ranges::max_element(users, {}, [](const ProcessOutcome* process) {
                 const Report& report = process->report;
                 return std::tuple(report.outcome() == Report::STOPPED_AT_STEP_LIMIT,
                                   !report.inference(), report.steps());
               }))->report;
  job.clear_ranks();
  job.clear_host_reads();
  job.clear_findings();
  job.clear_diverted();
  job.clear_inputs();
  job.clear_operators();

  std::vector<Note> notes;
  for (const ProcessOutcome& process : processes) {
    const Report& report = process.report;
    job.set_cards(std::max(job.cards(), report.cards()));
    if (!job.has_files() && report.has_files()) *job.mutable_files() = report.files();
    AddRows(report, job);
    const bool used_card = UsedCard(report);
    if (used_card && !report.inference()) job.set_inference(false);
    for (Note& note : NotesOf(report)) {
      const bool about_idling = note.code() == kNothingOnCardNote || note.code() == kFewStepsNote;
      if (used_card || (!about_idling && note.severity() != Note::INFO)) {
        notes.push_back(std::move(note));
      }
    }
  }
  SetNotes(std::move(notes), job);
  AddCards(users, job);
  *job.mutable_compilations() = MostCompilations(processes);
  SetJobOutcome(processes, error, job);
  Judge(job);
  job.set_nothing_ran(nothing_ran && job.outcome() != Report::DIED_OF_OUT_OF_MEMORY);
  if (nothing_ran || job.outcome() >= Report::INTERRUPTED || Refusals(job) > 0) job.set_fits(false);
  return job;
}

}  // namespace dryrun
