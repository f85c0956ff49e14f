#include "tracing/step_time.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "tracing/report.h"

namespace dryrun {

void SumUpSteps(Report& report) {
  report.clear_throughput();
  double seconds = 0;
  double flops = 0;
  double peak = 0;
  double tokens = 0;
  int64_t stated_tokens = 0;
  for (const RankReport& rank : report.ranks()) {
    const StepTime& step = rank.step();
    seconds = std::max(seconds, rank.estimated_step_seconds());
    flops += step.cards() * step.model_flops();
    peak += step.cards() * step.peak_flops_per_second();
    tokens += step.cards() * step.tokens();
    stated_tokens = std::max(stated_tokens, step.job_tokens());
  }
  if (seconds <= 0) return;
  Throughput& total = *report.mutable_throughput();
  total.set_step_seconds(seconds);
  total.set_tokens_per_step(stated_tokens > 0 ? static_cast<double>(stated_tokens) : tokens);
  total.set_tokens_per_second(total.tokens_per_step() / seconds);
  total.set_mfu(peak > 0 ? flops / (peak * seconds) : 0);
}

std::string RenderStepTime(const Report& report) {
  // A stored report may have no more than each rank's seconds.
  Report summed;
  for (const RankReport& rank : report.ranks()) {
    if (!rank.has_estimated_step_seconds()) continue;
    RankReport& copy = *summed.add_ranks();
    copy.set_rank(rank.rank());
    copy.set_estimated_step_seconds(rank.estimated_step_seconds());
    *copy.mutable_step() = rank.step();
  }
  SumUpSteps(summed);
  if (!summed.has_throughput()) return "";
  const Throughput& total = summed.throughput();
  std::string text =
      absl::StrFormat("\nStep time: about %s, an estimate", FormatSeconds(total.step_seconds()));
  if (total.tokens_per_step() > 0) {
    absl::StrAppendFormat(&text, "; %.0f tokens a second, at %.0f a step",
                          total.tokens_per_second(), total.tokens_per_step());
  }
  if (total.mfu() > 0) absl::StrAppendFormat(&text, "; MFU %.1f%%", 100 * total.mfu());
  text += "\n";
  bool has_heading = false;
  for (const RankReport& rank : summed.ranks()) {
    const StepTime& step = rank.step();
    if (step.compute_seconds() + step.host_seconds() <= 0) continue;
    if (!std::exchange(has_heading, true)) {
      text += "    rank  compute  copies  exposed communication  bubble    host\n";
    }
    const double scale = 100 / rank.estimated_step_seconds();
    absl::StrAppendFormat(&text, "  %6d %7.1f%% %6.1f%% %21.1f%% %6.1f%% %6.1f%%\n", rank.rank(),
                          scale * step.compute_seconds(), scale * step.copy_seconds(),
                          scale * step.communication_seconds(), scale * step.bubble_seconds(),
                          scale * std::max(step.host_seconds(), 0.0));
  }
  if (const std::string& error = summed.ranks(0).step().error(); !error.empty()) {
    absl::StrAppendFormat(&text, "  %s\n", error);
  }
  return text +
         "  Python, data loading and compilation are left out, and make a real step longer.\n";
}

}  // namespace dryrun
