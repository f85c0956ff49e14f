#include "simulator/analysis/analysis.h"

#include <algorithm>
#include <span>
#include <string>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "simulator/profile.pb.h"
#include "simulator/replay/replay.h"
#include "tracing/report.pb.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

// A foreach kernel has hundreds.
constexpr size_t kInputsTraced = 4;
// How many events the exact search for the smallest card may play: about a second's worth.
constexpr int64_t kSearchEffort = 20'000'000;

bool WithinLimits(Bytes reserved, Bytes headroom, const Report& report) {
  return headroom >= report.margin_bytes() &&
         (!report.has_budget_bytes() || reserved <= report.budget_bytes());
}

std::string DescribeInputs(std::span<const TensorSpec> inputs) {
  const auto describe = [](std::string* text, const TensorSpec& input) {
    absl::StrAppend(text, input.dtype, "[", absl::StrJoin(input.shape, ","), "]");
  };
  return absl::StrJoin(inputs.first(std::min(inputs.size(), kInputsTraced)), " ", describe) +
         (inputs.size() > kInputsTraced ? " ..." : "");
}

}  // namespace

void Analysis::KeepHistory() {
  if (history_ == nullptr && !device_.used()) {
    history_ = std::make_unique<HistoryRecorder>(device_.ledger());
  }
}

void Analysis::OnEvent(const AllocatorEvent& event) {
  requests_.Record(event);
  if (history_ != nullptr) history_->Record(event);
}

void Analysis::OnOutsideBytes(Bytes bytes) { requests_.RecordOutside(outside_ = bytes); }

void Analysis::OnAllocate(const Allocation& allocation) {
  growth_.Add(allocation);
  settling_.Add(allocation);
  if (history_ != nullptr) history_->Add(allocation, outside_);
}

void Analysis::OnFree(const Allocation& allocation) {
  if (!allocation.block->other_streams.empty()) requests_.RecordDeferredFree(allocation.address);
  growth_.Remove(allocation);
  settling_.Remove(allocation);
  if (history_ != nullptr) history_->Remove(allocation);
}

void Analysis::OnPhase(Phase phase) {
  if (history_ != nullptr) history_->EnterPhase(phase);
}

void Analysis::OnStep() {
  ++steps_;
  if (!requests_.full()) steps_logged_ = steps_;
  growth_.CompleteStep();
  settling_.CompleteStep(device_.ReservedBytes() + outside_);
  const Seconds now = device_.timeline().AllDoneAt();
  if (kernel_trace_ != nullptr) {
    kernel_trace_->AddStep({index_, clock_.step_began_at(), now}, device_.ledger().step());
  }
  clock_.CompleteStep(now);
}

void Analysis::RestartSteps() {
  steps_ = steps_logged_ = 0;
  growth_.RestartSteps();
  settling_.RestartSteps();
  if (history_ != nullptr) history_->RestartSteps();
}

void Analysis::OnWait(std::optional<StepClock::SpanId> span, Seconds start, Seconds delay) {
  if (span) clock_.Postpone(*span, delay);
  clock_.Add(Activity::kWaitingForRanks, start, start + delay);
  if (kernel_trace_ != nullptr) kernel_trace_->AddWait({index_, start, start + delay});
}

void Analysis::OnLaunch(const Kernel& kernel, const Context& context, Seconds duration) {
  const Seconds start = device_.timeline().last_start();
  last_span_ = clock_.Add(kernel.activity, start, start + duration);
  if (kernel.workspace > 0) settling_.UseWorkspace(kernel.workspace);
  clock_.CountWork(kernel, device_.ledger().phase());
  if (kernel_trace_ == nullptr || kernel_trace_->full()) return;
  const KernelTrace::Span span{index_, start, start + duration};
  kernel_trace_->AddMemory(span, device_.ledger().bytes(), device_.ReservedBytes());
  kernel_trace_->AddKernel(span, static_cast<int64_t>(context.stream), kernel.operation.name,
                           DescribeInputs(kernel.operation.inputs), context.site);
}

void Analysis::Describe(Report& report, RankReport& rank) const {
  // The first step includes the set-up.
  if (steps_ >= 2) clock_.Describe(card_, rank);
  growth_.Describe(rank);
  if (history_ != nullptr) history_->Describe(*rank.mutable_history());
  const bool fits = !rank.has_out_of_memory() &&
                    WithinLimits(rank.peak_reserved_bytes(), rank.headroom_bytes(), report);
  // Only PyTorch's allocator is replayed.
  if (fits || device_.dynamic_pool() != nullptr) return;
  const bool died = rank.has_out_of_memory() && oom_ == OomPolicy::kRaise;
  const RequestLog::Result baseline =
      requests_.Replay(card_, device_.allocator().config(), died, died ? 0 : kSearchEffort);
  if (rank.has_out_of_memory() && !died) FindNeed(baseline, report, rank);
  Advise(baseline, report, rank);
}

// The run itself went on with a card that grew whenever it had to. That is close to the need, but a
// card of that size from the start would have laid its memory out differently.
void Analysis::FindNeed(const RequestLog::Result& replayed, Report& report,
                        RankReport& rank) const {
  if (replayed.served || requests_.full()) {
    AddNote("need_estimated", Note::CAVEAT,
            "The need is an estimate: the run could not be replayed in full on a larger card.",
            report);
    if (replayed.served || replayed.peak_total < Need(rank)) return;
  }
  // Blocks are rounded differently there, by a little.
  const Bytes reserved = std::max(replayed.peak_reserved, rank.peak_allocated_bytes());
  const Bytes outside = std::max<Bytes>(replayed.peak_total - reserved, 0);
  rank.set_peak_reserved_bytes(reserved);
  rank.set_outside_allocator_bytes(outside);
  rank.set_headroom_bytes(rank.capacity_bytes() - Need(rank));
  rank.mutable_peak()->set_fragmentation_bytes(reserved - rank.peak_allocated_bytes());
  rank.mutable_peak()->set_runtime_overhead_bytes(outside);
  if (const double fraction = device_.allocator().config().memory_fraction; fraction < 1) {
    AddNote("memory_fraction", Note::WARNING,
            absl::StrCat("the program limits itself to ", 100 * fraction,
                         "% of the card. With that limit it needs a card of ",
                         FormatBytes(replayed.capacity), "."),
            report);
  }
}

void Analysis::Advise(const RequestLog::Result& baseline, const Report& report,
                      RankReport& rank) const {
  const bool died = rank.has_out_of_memory() && oom_ == OomPolicy::kRaise;
  const AllocatorConfig& own = device_.allocator().config();
  const auto fits = [&](const RequestLog::Result& result) {
    return result.served &&
           WithinLimits(result.peak_reserved, card_.capacity() - result.peak_total, report);
  };
  Advice& advice = *rank.mutable_advice();
  advice.set_partial(died || requests_.full());
  advice.set_steps(steps_logged_);
  // A log that ends early may not reach what went wrong, and then every setting would seem to help.
  if (fits(baseline)) return;
  advice.set_variable(card_.profile().allocator().config_variable());
  for (const char* settings : kAlternativeSettings) {
    absl::StatusOr<AllocatorConfig> config = ParseAllocatorConfig(card_.profile(), settings);
    if (!config.ok()) continue;
    config->memory_fraction = own.memory_fraction;
    const RequestLog::Result result = requests_.Replay(card_, *config, died);
    // The searches are only so fine.
    const Bytes noise = baseline.served ? 0 : baseline.peak_reserved / 200;
    if (!fits(result) && result.peak_reserved >= baseline.peak_reserved - noise) continue;
    Alternative& alternative = *advice.add_alternatives();
    alternative.set_alloc_conf(settings);
    alternative.set_fits(fits(result));
    alternative.set_peak_reserved_bytes(result.peak_reserved);
    alternative.set_saved_bytes(baseline.peak_reserved - result.peak_reserved);
  }
  std::ranges::sort(*advice.mutable_alternatives(), {}, [](const Alternative& alternative) {
    return std::tuple(!alternative.fits(), -alternative.saved_bytes(), alternative.alloc_conf());
  });
}

}  // namespace dryrun
