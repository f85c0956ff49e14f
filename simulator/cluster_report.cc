#include "simulator/cluster_report.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "simulator/ranks.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

using google::protobuf::RepeatedPtrField;
using ByRank = std::map<int, const Report*>;

// Lower is worse.
std::pair<bool, int64_t> Margin(const Report& report) {
  int64_t headroom = INT64_MAX;
  for (const RankReport& rank : report.ranks()) {
    headroom = std::min(headroom, rank.headroom_bytes());
  }
  return {report.fits(), headroom};
}

// A note that not all ranks have says whose it is.
std::vector<Note> MergeNotes(const ByRank& reports) {
  std::vector<Note> notes;
  std::map<std::string, std::vector<int>> owners;
  for (const auto& [rank, report] : reports) {
    for (const Note& note : NotesOf(*report)) {
      if (owners[note.text()].empty()) notes.push_back(note);
      owners[note.text()].push_back(rank);
    }
  }
  for (Note& note : notes) {
    const std::vector<int>& ranks = owners[note.text()];
    if (ranks.size() >= reports.size()) continue;
    note.set_text(absl::StrCat(ranks.size() == 1 ? "Rank " : "Ranks ", FormatRanks(ranks), ": ",
                               note.text()));
  }
  return notes;
}

// Leaves out a row whose key a lower rank has.
template <typename Row, typename Key>
RepeatedPtrField<Row> MergeRows(const ByRank& reports,
                                const RepeatedPtrField<Row>& (Report::*field)() const, Key key) {
  RepeatedPtrField<Row> rows;
  std::map<std::string, int> first_owner;
  for (const auto& [rank, report] : reports) {
    for (const Row& row : (report->*field)()) {
      if (first_owner.try_emplace(key(row), rank).first->second == rank) *rows.Add() = row;
    }
  }
  return rows;
}

void SetOutcome(const std::vector<RankOutcome>& outcomes, Report& merged) {
  merged.set_outcome(Report::FINISHED);
  merged.clear_error();
  for (const auto& [rank, reported, report] : outcomes) {
    if (report.outcome() == Report::FINISHED) continue;
    merged.set_outcome(report.outcome());
    if (report.outcome() == Report::STOPPED_AT_STEP_LIMIT) continue;
    merged.set_error(outcomes.size() == 1 ? report.error()
                                          : absl::StrCat("rank ", rank, ": ", report.error()));
    return;
  }
}

}  // namespace

Report MergeReports(const std::vector<RankOutcome>& outcomes, int cards) {
  ByRank reports;
  for (const RankOutcome& outcome : outcomes) {
    if (outcome.reported) reports[outcome.rank] = &outcome.report;
  }
  // What has no rule below is the worst rank's.
  Report merged = *std::ranges::min_element(reports, {}, [](const auto& entry) {
                     return Margin(*entry.second);
                   })->second;
  merged.set_cards(cards);
  SetOutcome(outcomes, merged);

  std::vector<int> simulated;
  for (const auto& [rank, report] : reports) simulated.push_back(rank);
  const StandIns stand_ins(cards, simulated);
  merged.clear_ranks();
  for (const auto& [rank, report] : reports) {
    for (const RankReport& card : report->ranks()) {
      RankReport& entry = *merged.add_ranks() = card;
      entry.set_rank(rank);
      const std::vector<int> represented = stand_ins.RepresentedBy(rank);
      entry.set_stands_for(FormatRanks(represented));
      if (entry.has_step()) entry.mutable_step()->set_cards(static_cast<int>(represented.size()));
    }
    merged.set_steps(std::max(merged.steps(), report->steps()));
    if (report->compilations().count() > merged.compilations().count()) {
      *merged.mutable_compilations() = report->compilations();
    }
  }
  SetNotes(MergeNotes(reports), merged);
  *merged.mutable_host_reads() = MergeRows(reports, &Report::host_reads, [](const HostRead& read) {
    return absl::StrCat(read.location(), read.operation(), read.guessed());
  });
  *merged.mutable_findings() = MergeRows(reports, &Report::findings, [](const Finding& finding) {
    return finding.location() + finding.message();
  });
  *merged.mutable_diverted() = MergeRows(reports, &Report::diverted, [](const Diversion& entry) {
    return entry.action() + entry.target();
  });
  Judge(merged);
  return merged;
}

}  // namespace dryrun
