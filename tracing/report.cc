#include "tracing/report.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/util/json_util.h"
#include "tracing/bytes.h"
#include "tracing/cluster_text.h"
#include "tracing/serving_text.h"
#include "tracing/step_time.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

using absl::StrAppend;
using absl::StrAppendFormat;
using absl::StrFormat;

constexpr int kRowsShown = 5;
// Growth that takes more steps than these to fill the card gets no forecast, and then no mention.
constexpr int64_t kLongRun = 100'000;
constexpr int64_t kLongestRun = 1'000'000;

// The JSON report has the rest.
template <typename Row>
auto FirstRows(const google::protobuf::RepeatedPtrField<Row>& rows, int limit = kRowsShown) {
  return std::span(rows.data(), std::min(rows.size(), limit));
}

std::string Count(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string NothingRan(const Report& report) {
  const bool on_npu = report.device_type() == "npu";
  const char* cause = "Check that the program moves its model to the card.";
  if (on_npu && !report.transfer()) {
    cause = "A script written for CUDA finds no GPU here, and needs --transfer.";
  } else if (report.device_type() == "cuda") {
    cause = "A script written for an NPU finds none here, and needs an Ascend --device.";
  }
  if (EndedEarly(report) && !absl::StrContains(absl::AsciiStrToLower(report.error()), "cuda")) {
    cause = "It ended before it reached one.";
  }
  return StrFormat("NOTHING RAN on %s: the command put nothing on a card\n%s", report.device(),
                   cause);
}

// What follows the need and the capacity in the first line.
std::string Balance(const Report& report, const RankReport& worst, bool cut_short) {
  const Bytes headroom = worst.headroom_bytes();
  if (headroom < 0) return absl::StrCat(", ", FormatBytes(-headroom), " too much");
  if (worst.has_out_of_memory()) {
    return StrFormat(", and then %s more, which the allocator refused",
                     FormatBytes(worst.out_of_memory().requested_bytes()));
  }
  if (cut_short) return "";
  return absl::StrCat(", ", FormatBytes(headroom), " of headroom",
                      headroom < report.margin_bytes() ? ", which is less than the margin" : "");
}

std::string Verdict(const Report& report) {
  if (report.nothing_ran()) return NothingRan(report);
  const bool cut_short = EndedEarly(report) || report.outcome() == Report::DIED_OF_OUT_OF_MEMORY;
  const std::string limit = StepLimitText(report);
  const std::string where = absl::StrCat(report.device(), limit.empty() ? "" : " ", limit);
  absl::string_view word = cut_short ? "INCOMPLETE" : report.ranks().empty() ? "RAN" : "FITS";
  if (Refusals(report) > 0) word = "WOULD FAIL";
  if (report.ranks().empty()) {
    return StrFormat("%s on %s (level 0: memory is left out)", word, where);
  }
  const RankReport& worst = WorstRank(report);
  if (worst.has_out_of_memory() || worst.headroom_bytes() < report.margin_bytes() ||
      report.outcome() == Report::DIED_OF_OUT_OF_MEMORY) {
    word = "DOES NOT FIT";
  } else if (!worst.fits()) {
    word = "OVER BUDGET";
  }
  const bool refused = worst.has_out_of_memory() && worst.headroom_bytes() >= 0;
  return StrFormat("%s on %s: needs %s%s of %s%s", word, where,
                   cut_short || refused ? "at least " : "", FormatBytes(Need(worst)),
                   FormatBytes(worst.capacity_bytes()), Balance(report, worst, cut_short));
}

void AppendHolders(absl::string_view title, const google::protobuf::RepeatedPtrField<Holder>& rows,
                   std::string& text) {
  if (!rows.empty()) StrAppend(&text, "\n", title, "\n");
  for (const Holder* row : FirstRows(rows)) {
    StrAppendFormat(&text, "  %12s  %s\n", FormatBytes(row->bytes()), row->name());
  }
}

void AppendReplay(const RankReport& rank, std::string& text) {
  const Replay& replay = rank.replay();
  const auto settings = [](const std::string& conf) { return conf.empty() ? "(defaults)" : conf; };
  StrAppendFormat(&text, "\nThe recording has %s and reserved %s%s.\n",
                  Count(replay.requests(), "request"),
                  FormatBytes(replay.recorded_peak_reserved_bytes()),
                  replay.recorded_out_of_memory() ? " before it ran out of memory" : "");
  StrAppendFormat(&text, "The allocator reproduces %d of its addresses and %d of %s.\n",
                  replay.matching_addresses(), replay.matching_segment_events(),
                  Count(replay.segment_events(), "segment event"));
  if (!replay.first_divergence().empty()) {
    StrAppend(&text, "First divergence: ", replay.first_divergence(), "\n");
  }
  StrAppendFormat(&text, "\nPeak: %s allocated, %s reserved with %s\n",
                  FormatBytes(rank.peak_allocated_bytes()), FormatBytes(rank.peak_reserved_bytes()),
                  settings(replay.alloc_conf()));
  StrAppend(&text, "\nReserved under other settings\n");
  for (const Alternative& other : replay.alternatives()) {
    absl::string_view verdict = other.fits() ? "fits" : "out of memory";
    if (other.fits() && !rank.fits()) verdict = "avoids the out-of-memory";
    StrAppendFormat(&text, "  %12s  %-28s %s\n", FormatBytes(other.peak_reserved_bytes()),
                    settings(other.alloc_conf()), verdict);
  }
}

void AppendAdvice(const Advice& advice, std::string& text) {
  if (advice.variable().empty()) {
    if (advice.partial()) {
      StrAppendFormat(&text, "\nNo allocator advice: a replay of %s does not reach the failure.\n",
                      Count(advice.steps(), "step"));
    }
    return;
  }
  StrAppendFormat(&text, "\nAdvice, from replaying the run%s under other allocator settings\n",
                  advice.partial() ? " as far as step " + absl::StrCat(advice.steps() + 1) : "");
  for (const Alternative& other : advice.alternatives()) {
    StrAppendFormat(&text, "  %s=%s saves %s and %s\n", advice.variable(), other.alloc_conf(),
                    FormatBytes(std::max<Bytes>(other.saved_bytes(), 0)),
                    !other.fits()      ? "still does not fit"
                    : advice.partial() ? "fits that far"
                                       : "fits");
  }
  if (advice.alternatives().empty()) StrAppend(&text, "  None of them saves memory.\n");
}

void AppendGrowth(const RankReport& rank, std::string& text) {
  Bytes total = 0;
  for (const Growth& growth : rank.growth()) total += growth.bytes_per_step();
  const Bytes room = rank.headroom_bytes() + rank.peak().fragmentation_bytes();
  if (total <= 0 || (rank.fits() ? room : rank.capacity_bytes()) / total > kLongestRun) return;
  StrAppendFormat(&text, "\nMemory grows by %s every step%s\n", FormatBytes(total),
                  rank.fits() && room / total <= kLongRun
                      ? ", which fills the card within " + Count(room / total + 1, "more step")
                      : "");
  for (const Growth* growth : FirstRows(rank.growth())) {
    StrAppendFormat(&text, "  %12s  made at %s and never freed\n",
                    FormatBytes(growth->bytes_per_step()), growth->location());
  }
}

void AppendRank(const Report& report, const RankReport& rank, std::string& text) {
  if (report.ranks_size() > 1) {
    StrAppendFormat(&text, "\n== Rank %d, card %d ==\n", rank.rank(), rank.device_index());
  }
  if (rank.has_out_of_memory()) {
    const OutOfMemory& failure = rank.out_of_memory();
    StrAppendFormat(
        &text, "\nThe card runs out of memory at %s%s:\n  %s\n", failure.location(),
        rank.has_replay() ? "" : StrFormat(", in step %d (%s)", failure.step(), failure.phase()),
        failure.message());
  }
  AppendAdvice(rank.advice(), text);
  AppendGrowth(rank, text);
  if (rank.has_replay()) AppendReplay(rank, text);
  if (rank.has_replay() || rank.peak_reserved_bytes() == 0) return;
  const Peak& peak = rank.peak();
  StrAppendFormat(&text, "\nPeak in step %d (%s) at %s: %s allocated, %s reserved\n", peak.step(),
                  peak.phase(), peak.location(), FormatBytes(rank.peak_allocated_bytes()),
                  FormatBytes(rank.peak_reserved_bytes()));
  for (const auto& [label, bytes] : AllPeakParts(peak)) {
    if (bytes == 0 && (report.inference() || absl::string_view(label) == "KV cache")) continue;
    StrAppendFormat(&text, "  %12s  %3.0f%%  %s\n", FormatBytes(bytes),
                    100.0 * static_cast<double>(bytes) / static_cast<double>(Need(rank)), label);
  }
  if (rank.has_dynamic_pool()) {
    const DynamicPoolReport& pool = rank.dynamic_pool();
    StrAppendFormat(&text,
                    "\nMindSpore's pool (VMM %s) peaks at %s without fragments and %s with.\n"
                    "Its budget is %s; the rest of the card is shown as runtime overhead.\n",
                    pool.vmm() ? "on" : "off", FormatBytes(pool.peak_without_fragments_bytes()),
                    FormatBytes(pool.peak_with_fragments_bytes()),
                    FormatBytes(pool.budget_bytes()));
  }
  AppendHolders("Modules that hold most", peak.modules(), text);
  AppendHolders("Lines that hold most", peak.lines(), text);
}

void AppendGroups(absl::string_view title,
                  const google::protobuf::RepeatedPtrField<CompilationGroup>& groups,
                  std::string& text) {
  if (!groups.empty()) StrAppendFormat(&text, "  %8s %10s  %s\n", "compiled", "cache hits", title);
  for (const CompilationGroup* group : FirstRows(groups)) {
    StrAppendFormat(&text, "  %8d %10d  %s\n", group->count(), group->cache_hits(), group->name());
  }
}

void AppendCompilations(const Compilations& compilations, std::string& text) {
  if (compilations.count() == 0 && compilations.graphs().empty()) return;
  StrAppendFormat(&text, "\n%s, %s\n", Count(compilations.count(), "compilation"),
                  Count(compilations.cache_hits(), "cache hit"));
  AppendGroups("by operator", compilations.by_operator(), text);
  AppendGroups("by line", compilations.by_line(), text);
  AppendGroups("by step", compilations.by_step(), text);
  for (const GraphEvent* event : FirstRows(compilations.graphs(), 2 * kRowsShown)) {
    StrAppendFormat(&text, "  %s at %s in step %d%s%s\n", event->kind(), event->location(),
                    event->step(), event->reason().empty() ? "" : ": ", event->reason());
  }
  if (compilations.storms().empty()) return;
  StrAppendFormat(&text,
                  "\nRecompilation storm: padding to power-of-two buckets would leave %d of %s\n",
                  compilations.count_with_buckets(), Count(compilations.count(), "compilation"));
  for (const Storm* storm : FirstRows(compilations.storms(), 3)) {
    StrAppendFormat(&text, "  %s at %s: dimension %d of input %d takes %d sizes, %d to %d\n",
                    storm->operator_name(), storm->location(), storm->dimension(), storm->input(),
                    storm->distinct_sizes(), storm->smallest_size(), storm->largest_size());
  }
}

void AppendGuesses(const Report& report, std::string& text) {
  google::protobuf::RepeatedPtrField<HostRead> guesses;
  std::ranges::copy_if(report.host_reads(), RepeatedFieldBackInserter(&guesses),
                       &HostRead::guessed);
  if (guesses.empty()) return;
  StrAppendFormat(&text, "\nValues were guessed for %s\n", Count(guesses.size(), "call stack"));
  for (const HostRead* read : FirstRows(guesses)) {
    StrAppendFormat(&text, "  %s: %s gave %s, %s\n", read->location(), read->operation(),
                    read->value(), Count(read->count(), "time"));
  }
}

void AppendFindings(const Report& report, bool refused, std::string& text) {
  google::protobuf::RepeatedPtrField<Finding> rows;
  std::ranges::copy_if(report.findings(), RepeatedFieldBackInserter(&rows),
                       [refused](const Finding& row) { return row.refused() == refused; });
  if (rows.empty()) return;
  StrAppend(&text, refused ? "\nA real card would refuse these calls\n" : "\nPortability\n");
  const auto shown = FirstRows(rows, refused ? rows.size() : 2 * kRowsShown);
  for (const Finding* finding : shown) {
    StrAppendFormat(
        &text, "  %s: %s (%s%s)\n", finding->location(), finding->message(),
        finding->bytes() > 0 ? "up to " + FormatBytes(finding->bytes()) + " each, " : "",
        Count(finding->count(), "time"));
  }
  if (const int64_t rest = rows.size() - std::ssize(shown); rest > 0) {
    StrAppendFormat(&text, "  and %d more, listed in the JSON report\n", rest);
  }
}

void AppendDoubts(const OperatorCounts& operators, std::string& text) {
  if (operators.near_peak().empty()) return;
  StrAppend(
      &text,
      "\nOperators near the peak whose scratch memory is in doubt, with their tensors' size\n");
  for (const DoubtfulOperator* row : FirstRows(operators.near_peak())) {
    StrAppendFormat(&text, "  %12s  %s at %s (%s)\n", FormatBytes(row->tensor_bytes()), row->name(),
                    row->location(), row->unknown() ? "unknown" : "extrapolated");
  }
}

void AppendDiversions(const Report& report, std::string& text) {
  if (!report.diverted().empty()) StrAppend(&text, "\nDiverted, so that nothing real changes\n");
  const auto shown = FirstRows(report.diverted(), 2 * kRowsShown);
  for (const Diversion* diversion : shown) {
    StrAppendFormat(&text, "  %s: %s\n", diversion->action(), diversion->target());
  }
  if (const int64_t rest = report.diverted_size() - std::ssize(shown); rest > 0) {
    StrAppendFormat(&text, "  and %d more, listed in the JSON report\n", rest);
  }
}

void AppendInputs(const Report& report, std::string& text) {
  if (!report.inputs().empty()) StrAppend(&text, "\nInputs\n");
  for (const ModuleInputs* inputs : FirstRows(report.inputs())) {
    const bool varied = inputs->smallest() != inputs->largest();
    StrAppendFormat(&text, "  %s, %s: %s%s\n", inputs->module(), Count(inputs->calls(), "call"),
                    varied ? absl::StrCat("from ", inputs->smallest(), " to ") : "",
                    inputs->largest());
  }
}

void AppendPaths(absl::string_view title,
                 const google::protobuf::RepeatedPtrField<std::string>& paths, int64_t unlisted,
                 std::string& text) {
  const auto shown = FirstRows(paths);
  for (const std::string* path : shown) StrAppend(&text, "  ", title, ": ", *path, "\n");
  if (const int64_t rest = paths.size() - std::ssize(shown) + unlisted; rest > 0) {
    StrAppendFormat(&text, "  and %d more\n", rest);
  }
}

void AppendFiles(const Files& files, std::string& text) {
  if (files.protection().empty()) return;
  StrAppendFormat(&text, "\nFiles were protected %s%s%s\n",
                  files.protection() == "kernel" ? "by the kernel" : "by the Python layer",
                  files.why_not_kernel().empty() ? "" : ": ", files.why_not_kernel());
  AppendPaths("changed", files.changed(), 0, text);
  AppendPaths("left on disk", files.left(), files.more_left(), text);
}

}  // namespace

const RankReport& WorstRank(const Report& report) {
  return *std::ranges::min_element(report.ranks(), {}, [](const RankReport& rank) {
    return std::pair(rank.fits(), rank.headroom_bytes());
  });
}

std::array<std::pair<const char*, int64_t>, 8> AllPeakParts(const Peak& peak) {
  return {{{"parameters", peak.parameter_bytes()},
           {"gradients", peak.gradient_bytes()},
           {"optimizer state", peak.optimizer_state_bytes()},
           {"activations", peak.activation_bytes()},
           {"temporaries", peak.temporary_bytes()},
           {"KV cache", peak.kv_cache_bytes()},
           {"fragmentation", peak.fragmentation_bytes()},
           {"runtime overhead", peak.runtime_overhead_bytes()}}};
}

std::array<std::pair<const char*, int64_t>, 7> PeakParts(const Peak& peak) {
  auto all = AllPeakParts(peak);
  all[3].second += peak.kv_cache_bytes();
  return {all[0], all[1], all[2], all[3], all[4], all[6], all[7]};
}

std::string StepLimitText(const Report& report) {
  if (report.outcome() != Report::STOPPED_AT_STEP_LIMIT) return "";
  return report.steps() == 1 ? "in the first step"
                             : absl::StrCat("in the first ", report.steps(), " steps");
}

std::string FormatSeconds(double seconds) {
  if (seconds >= 0.1) return StrFormat("%.2f s", seconds);
  return StrFormat("%.2g ms", 1e3 * seconds);
}

std::string RenderText(const Report& report) {
  std::string text = absl::StrCat("dryrun: ", Verdict(report), "\n");
  for (const std::string& violation : report.violations()) {
    StrAppend(&text, "Limit exceeded: ", violation, "\n");
  }
  // A program may find by itself that the card has no room.
  const bool gave_up = report.outcome() == Report::DIED_OF_OUT_OF_MEMORY &&
                       std::ranges::none_of(report.ranks(), &RankReport::has_out_of_memory);
  if (EndedEarly(report) || gave_up) {
    StrAppend(&text, "The program ended early: ", report.error(), "\n");
  }
  if (!report.stack().empty() && !report.nothing_ran()) {
    StrAppend(&text, "Software stack: ", report.stack(), "\n");
  }
  AppendFindings(report, /*refused=*/true, text);
  text += RenderStandIns(report);
  for (const RankReport& rank : report.ranks()) {
    AppendRank(report, rank, text);
    text += RenderTraffic(rank);
  }
  text += report.serving().empty() ? RenderStepTime(report) : "";
  for (const Serving& serving : report.serving()) text += RenderServing(serving);
  AppendDoubts(report.operators(), text);
  AppendInputs(report, text);
  AppendCompilations(report.compilations(), text);
  AppendFindings(report, /*refused=*/false, text);
  AppendGuesses(report, text);
  AppendDiversions(report, text);
  AppendFiles(report.files(), text);
  if (!report.notes().empty()) StrAppend(&text, "\nNotes\n");
  for (const std::string& note : report.notes()) StrAppend(&text, "  ", note, "\n");
  return text;
}

std::string RenderJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  // Fails only for unresolvable Any fields, which our messages do not have.
  static_cast<void>(google::protobuf::util::MessageToJsonString(message, &json, options));
  return json;
}

int ExitStatus(const Report& report) {
  if (EndedEarly(report) || report.nothing_ran() || Refusals(report) > 0) return 1;
  if (report.outcome() == Report::DIED_OF_OUT_OF_MEMORY) return 3;
  return report.fits() && report.violations().empty() ? 0 : 3;
}

}  // namespace dryrun
