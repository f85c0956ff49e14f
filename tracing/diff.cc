#include "tracing/diff.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tracing/report.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

using absl::StrAppend;
using absl::StrAppendFormat;
using absl::StrFormat;

constexpr size_t kModulesShown = 5;

// A code span, so that a name can neither mention someone nor break out of its table cell.
std::string Code(absl::string_view text) {
  std::string fence = "`";
  while (text.find(fence) != absl::string_view::npos) fence += '`';
  const char* pad = fence.size() > 1 ? " " : "";
  return absl::StrCat(
      fence, pad, absl::StrReplaceAll(text, {{"|", "\\|"}, {"\n", " "}, {"\r", " "}}), pad, fence);
}

double Percent(int64_t part, int64_t whole) {
  return 100 * static_cast<double>(part) / static_cast<double>(whole);
}

std::string Change(Bytes before, Bytes after) {
  if (before == after) return "";
  return absl::StrCat(after > before ? "+" : "-", FormatBytes(std::abs(after - before)),
                      before > 0 ? StrFormat(" (%+.1f%%)", Percent(after - before, before)) : "");
}

void AppendBytes(absl::string_view label, Bytes before, Bytes after, std::string& table) {
  StrAppendFormat(&table, "| %s | %s | %s | %s |\n", label, FormatBytes(before), FormatBytes(after),
                  Change(before, after));
}

void AppendCount(absl::string_view label, int64_t before, int64_t after, std::string& table) {
  StrAppendFormat(&table, "| %s | %d | %d | %s |\n", label, before, after,
                  before == after ? "" : StrFormat("%+d", after - before));
}

// A report lists only its largest modules, so one that is missing may still hold something.
void AppendModules(const Peak& before, const Peak& after, std::string& table) {
  std::vector<std::pair<const Holder*, const Holder*>> changed;
  for (const Holder& now : after.modules()) {
    const auto then = std::ranges::find(before.modules(), now.name(), &Holder::name);
    if (then != before.modules().end() && then->bytes() != now.bytes()) {
      changed.emplace_back(&*then, &now);
    }
  }
  std::ranges::sort(changed, {}, [](const auto& pair) {
    return std::pair(-std::abs(pair.second->bytes() - pair.first->bytes()), pair.first->name());
  });
  changed.resize(std::min(changed.size(), kModulesShown));
  for (const auto& [then, now] : changed) {
    AppendBytes(Code(now->name()), then->bytes(), now->bytes(), table);
  }
}

void AppendMemory(const RankReport& before, const RankReport& after, std::string& table) {
  AppendBytes("**Peak reserved**", before.peak_reserved_bytes(), after.peak_reserved_bytes(),
              table);
  AppendBytes("**Peak allocated**", before.peak_allocated_bytes(), after.peak_allocated_bytes(),
              table);
  const auto then = AllPeakParts(before.peak());
  const auto now = AllPeakParts(after.peak());
  for (size_t i = 0; i < now.size(); ++i) {
    if (then[i].second != now[i].second) {
      AppendBytes(now[i].first, then[i].second, now[i].second, table);
    }
  }
  AppendModules(before.peak(), after.peak(), table);
  if (before.has_estimated_step_seconds() && after.has_estimated_step_seconds()) {
    StrAppendFormat(&table, "| Step time (estimate) | %s | %s | |\n",
                    FormatSeconds(before.estimated_step_seconds()),
                    FormatSeconds(after.estimated_step_seconds()));
  }
}

std::vector<std::string> Regressions(const Report& before, const Report& after,
                                     const DiffLimits& limits) {
  std::vector<std::string> found;
  const auto check = [&](absl::string_view what, Bytes then, Bytes now) {
    const Bytes allowed =
        limits.bytes + static_cast<Bytes>(static_cast<double>(then) * limits.percent / 100);
    if (now - then <= allowed) return;
    found.push_back(StrFormat("Peak %s memory changed by %s, and the threshold is %s.", what,
                              Change(then, now), FormatBytes(allowed)));
  };
  if (before.fits() && !after.fits() && !EndedEarly(after))
    found.emplace_back("The job no longer fits.");
  if (!after.ranks().empty()) {
    // Both, because reserved memory stops growing when the card is full.
    const RankReport& then = WorstRank(before);
    const RankReport& now = WorstRank(after);
    check("reserved", then.peak_reserved_bytes(), now.peak_reserved_bytes());
    check("allocated", then.peak_allocated_bytes(), now.peak_allocated_bytes());
  }
  const int64_t added = after.compilations().count() - before.compilations().count();
  if (limits.new_compilations && added > *limits.new_compilations) {
    found.push_back(StrFormat("Compilations rose by %d, and the limit is %d.", added,
                              *limits.new_compilations));
  }
  return found;
}

std::vector<std::string> Remarks(const Report& before, const Report& after) {
  std::vector<std::string> remarks;
  if (EndedEarly(before)) {
    remarks.emplace_back("The old run ended early, so its figures are lower bounds.");
  }
  if (before.device() != after.device()) remarks.emplace_back("The runs used different cards.");
  if (!before.stack().empty() && !after.stack().empty() && before.stack() != after.stack()) {
    remarks.push_back(StrFormat("The runs simulated different software, %s and %s.",
                                Code(before.stack()), Code(after.stack())));
  }
  if (before.steps() != after.steps()) {
    remarks.push_back(StrFormat("The runs took %d and %d steps.", before.steps(), after.steps()));
  }
  for (const std::string& violation : after.violations()) {
    remarks.push_back(absl::StrCat("The new run exceeded a limit of its own: ", Code(violation)));
  }
  if (after.ranks().empty()) return remarks;
  const RankReport& rank = WorstRank(after);
  if (rank.has_out_of_memory()) {
    remarks.push_back(
        absl::StrCat("The card runs out of memory at ", Code(rank.out_of_memory().location())));
  }
  for (const Growth& growth : rank.growth()) {
    remarks.push_back(StrFormat("Memory allocated at %s grows by %s every step.",
                                Code(growth.location()), FormatBytes(growth.bytes_per_step())));
  }
  return remarks;
}

std::string Fit(const Report& report) {
  const char* verdict = report.fits() ? "fits" : "**does not fit**";
  if (ExitStatus(report) == 1) verdict = EndedEarly(report) ? "**ended early** on" : "**fails** on";
  return absl::StrCat(verdict, " ", Code(report.device()));
}

}  // namespace

absl::StatusOr<Diff> Compare(const Report& before, const Report& after, const DiffLimits& limits) {
  if (!UsedCard(before) || !UsedCard(after)) {
    const Report& idle = UsedCard(after) ? before : after;
    return Diff{StrFormat("### dryrun: NOTHING RAN\n\n- The %s run put nothing on a card, so there "
                          "is nothing to compare.\n%s",
                          &idle == &after ? "new" : "old",
                          EndedEarly(idle) ? "- It ended early: " + Code(idle.error()) + "\n" : ""),
                1};
  }
  if (before.ranks().empty() != after.ranks().empty()) {
    return absl::InvalidArgumentError(absl::StrCat("the ", after.ranks().empty() ? "new" : "old",
                                                   " report has no memory figures to compare"));
  }
  std::vector<std::string> reasons = Regressions(before, after, limits);
  Diff diff{"### dryrun: within the threshold\n\n"};
  if (Refusals(after) > 0) {
    diff = {"### dryrun: a real card would refuse the new run\n\n", 1};
    for (const Finding& finding : after.findings()) {
      if (!finding.refused()) continue;
      reasons.push_back(absl::StrCat(Code(finding.location()), ": ", Code(finding.message())));
    }
  } else if (ExitStatus(after) == 1) {
    diff = {"### dryrun: the new run ended early\n\n", 1};
    reasons.insert(reasons.begin(), "Its figures are lower bounds: " + Code(after.error()));
  } else if (!reasons.empty()) {
    diff = {"### dryrun: past the threshold\n\n", 3};
  }
  std::string& text = diff.markdown;
  for (const std::string& reason : reasons) StrAppend(&text, "- ", reason, "\n");
  StrAppend(&text, reasons.empty() ? "" : "\n", "| | Old | New | Change |\n|---|--:|--:|--:|\n");
  StrAppendFormat(&text, "| Verdict | %s | %s | |\n", Fit(before), Fit(after));
  if (!after.ranks().empty()) AppendMemory(WorstRank(before), WorstRank(after), text);
  AppendCount("Compilations", before.compilations().count(), after.compilations().count(), text);
  AppendCount("Call stacks with a guessed value",
              std::ranges::count_if(before.host_reads(), &HostRead::guessed),
              std::ranges::count_if(after.host_reads(), &HostRead::guessed), text);
  AppendCount("Portability findings", before.findings_size(), after.findings_size(), text);
  const std::vector<std::string> remarks = Remarks(before, after);
  if (!remarks.empty()) text += "\n";
  for (const std::string& remark : remarks) StrAppend(&text, "- ", remark, "\n");
  return diff;
}

}  // namespace dryrun
