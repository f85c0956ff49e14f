#include "tracing/verdict.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "tracing/report.h"
#include "tracing/step_time.h"

namespace dryrun {
namespace {

constexpr absl::string_view kWarningPrefix = "Warning: ";
constexpr absl::string_view kThinHeadroomNote = "thin_headroom";

Note MakeNote(absl::string_view code, Note::Severity severity, absl::string_view text) {
  Note note;
  note.set_code(std::string(code));
  note.set_severity(absl::ConsumePrefix(&text, kWarningPrefix) ? Note::WARNING : severity);
  note.set_text(std::string(text));
  return note;
}

std::string LineOf(const Note& note) {
  return absl::StrCat(note.severity() == Note::WARNING ? kWarningPrefix : "", note.text());
}

void JudgeRank(RankReport& rank, Report& report) {
  const std::string whose = report.ranks_size() > 1 ? absl::StrCat("Rank ", rank.rank(), ": ") : "";
  rank.set_fits(!rank.has_out_of_memory() && rank.headroom_bytes() >= 0);
  if (rank.fits() && rank.headroom_bytes() < report.margin_bytes()) {
    rank.set_fits(false);
    report.add_violations(absl::StrFormat("%sthe headroom is %s, and the margin is %s", whose,
                                          FormatBytes(rank.headroom_bytes()),
                                          FormatBytes(report.margin_bytes())));
  }
  if (report.has_budget_bytes() && rank.peak_reserved_bytes() > report.budget_bytes()) {
    rank.set_fits(false);
    report.add_violations(absl::StrFormat("%speak reserved memory is %s, and the budget is %s",
                                          whose, FormatBytes(rank.peak_reserved_bytes()),
                                          FormatBytes(report.budget_bytes())));
  }
}

void WarnOfThinHeadroom(Report& report) {
  std::vector<Note> notes = NotesOf(report);
  std::erase_if(notes, [](const Note& note) { return note.code() == kThinHeadroomNote; });
  const bool claims_a_fit =
      report.fits() && !EndedEarly(report) && !report.ranks().empty() && UsedCard(report);
  if (claims_a_fit && WorstRank(report).headroom_bytes() < kKnownUncertainty) {
    notes.push_back(MakeNote(
        kThinHeadroomNote, Note::WARNING,
        absl::StrFormat("%s of headroom is within the known uncertainty: real jobs have held up to "
                        "%s outside the allocator. Use --margin to require more.",
                        FormatBytes(WorstRank(report).headroom_bytes()),
                        FormatBytes(kKnownUncertainty))));
  }
  SetNotes(std::move(notes), report);
}

}  // namespace

Bytes Need(const RankReport& rank) {
  return rank.peak_reserved_bytes() + rank.outside_allocator_bytes();
}

bool UsedCard(const RankReport& rank) {
  return rank.peak_reserved_bytes() > 0 || rank.has_out_of_memory();
}

bool UsedCard(const Report& report) {
  // Level 0 has no figures to go by.
  if (report.ranks().empty()) {
    return !report.nothing_ran() &&
           std::ranges::none_of(report.typed_notes(),
                                [](const Note& note) { return note.code() == kNothingOnCardNote; });
  }
  return std::ranges::any_of(report.ranks(), [](const RankReport& rank) { return UsedCard(rank); });
}

bool EndedEarly(const Report& report) {
  return report.outcome() == Report::FAILED || report.outcome() == Report::INTERRUPTED;
}

int64_t Refusals(const Report& report) {
  return std::ranges::count_if(report.findings(), &Finding::refused);
}

void Judge(Report& report) {
  report.clear_violations();
  for (RankReport& rank : *report.mutable_ranks()) JudgeRank(rank, report);
  report.set_fits(std::ranges::all_of(report.ranks(), &RankReport::fits));
  const int64_t guesses = std::ranges::count_if(report.host_reads(), &HostRead::guessed);
  if (report.strict() && guesses > 0) {
    report.add_violations(
        absl::StrCat("strict mode allows no guessed value; call stacks with one: ", guesses));
  }
  if (report.has_max_compilations() && report.compilations().count() > report.max_compilations()) {
    report.add_violations(absl::StrFormat("%d compilations, and the limit is %d",
                                          report.compilations().count(),
                                          report.max_compilations()));
  }
  if (const int64_t findings = report.findings_size() - Refusals(report);
      report.fail_on_findings() && findings > 0) {
    report.add_violations(
        absl::StrCat("no portability finding is allowed, and the run has ", findings));
  }
  WarnOfThinHeadroom(report);
  SumUpSteps(report);
}

std::vector<Note> NotesOf(const Report& report) {
  std::vector<Note> notes(report.typed_notes().begin(), report.typed_notes().end());
  absl::flat_hash_set<std::string> typed;
  for (const Note& note : notes) typed.insert(LineOf(note));
  for (const std::string& line : report.notes()) {
    if (!typed.contains(line)) notes.push_back(MakeNote("", Note::CAVEAT, line));
  }
  return notes;
}

void SetNotes(std::vector<Note> notes, Report& report) {
  std::vector<Note*> ordered;
  for (const Note::Severity severity : {Note::WARNING, Note::CAVEAT, Note::INFO}) {
    for (Note& note : notes) {
      if (note.severity() == severity) ordered.push_back(&note);
    }
  }
  report.clear_notes();
  report.clear_typed_notes();
  absl::flat_hash_set<std::string> seen;
  for (Note* note : ordered) {
    if (!seen.insert(note->text()).second) continue;
    report.add_notes(LineOf(*note));
    *report.add_typed_notes() = std::move(*note);
  }
}

void AddNote(absl::string_view code, Note::Severity severity, absl::string_view text,
             Report& report) {
  std::vector<Note> notes = NotesOf(report);
  notes.push_back(MakeNote(code, severity, text));
  SetNotes(std::move(notes), report);
}

}  // namespace dryrun
