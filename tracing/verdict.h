// The rules that turn a report's figures into its verdict, and the notes that qualify it.
#pragma once

#include <vector>

#include "absl/strings/string_view.h"
#include "tracing/bytes.h"
#include "tracing/report.pb.h"

namespace dryrun {

// The most that real jobs have been seen to hold outside the allocator. Less headroom than this is
// no promise of a fit.
inline constexpr Bytes kKnownUncertainty = 29 * kGiB / 10;

// Notes about a process that put nothing on its card.
inline constexpr absl::string_view kNothingOnCardNote = "nothing_on_card";
inline constexpr absl::string_view kFewStepsNote = "few_steps";

// Peak reserved memory, and what lies outside the allocator.
Bytes Need(const RankReport& rank);

// Whether anything asked the card for memory. At level 0, whether an operator was launched.
bool UsedCard(const RankReport& rank);
bool UsedCard(const Report& report);

// The program failed or was interrupted.
bool EndedEarly(const Report& report);
// The findings at which a real card would have raised an error.
int64_t Refusals(const Report& report);

// Sets every `fits`, the violations and the notes about headroom, from the figures and the limits.
void Judge(Report& report);

// Includes, with no code, lines of `notes` that have no typed form, as in an older report.
std::vector<Note> NotesOf(const Report& report);
// Sets both forms, most important first and without repeats.
void SetNotes(std::vector<Note> notes, Report& report);
void AddNote(absl::string_view code, Note::Severity severity, absl::string_view text,
             Report& report);

}  // namespace dryrun
