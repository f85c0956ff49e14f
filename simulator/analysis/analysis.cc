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

namespace dryrun {
namespace {

// A foreach kernel has hundreds.
constexpr size_t kInputsTraced = 4;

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
  if (history_ != nullptr) history_->Add(allocation, outside_);
}

void Analysis::OnFree(const Allocation& allocation) {
  if (!allocation.block->other_streams.empty()) requests_.RecordDeferredFree(allocation.address);
  growth_.Remove(allocation);
  if (history_ != nullptr) history_->Remove(allocation);
}

void Analysis::OnPhase(Phase phase) {
  if (history_ != nullptr) history_->EnterPhase(phase);
}

void Analysis::OnStep() {
  ++steps_;
  if (!requests_.full()) steps_logged_ = steps_;
  growth_.CompleteStep();
  const Seconds now = device_.timeline().AllDoneAt();
  if (kernel_trace_ != nullptr) {
    kernel_trace_->AddStep({index_, step_began_at_, now}, device_.ledger().step());
  }
  last_step_ = now - std::exchange(step_began_at_, now);
}

void Analysis::Trace(const Kernel& kernel, const Context& context) {
  const Timeline& timeline = device_.timeline();
  const KernelTrace::Span span{index_, timeline.last_start(),
                               timeline.last_start() + kernel.duration};
  kernel_trace_->AddMemory(span, device_.ledger().bytes(), device_.ReservedBytes());
  kernel_trace_->AddKernel(span, static_cast<int64_t>(context.stream), kernel.operation.name,
                           DescribeInputs(kernel.operation.inputs), context.site);
}

void Analysis::Describe(std::optional<Bytes> budget, RankReport& rank) const {
  // The first step includes the set-up.
  if (steps_ >= 2) rank.set_estimated_step_seconds(last_step_);
  growth_.Describe(rank);
  // The settings that are tried are PyTorch's.
  if (!rank.fits() && device_.dynamic_pool() == nullptr) Advise(budget, rank);
  if (history_ != nullptr) history_->Describe(*rank.mutable_history());
}

void Analysis::Advise(std::optional<Bytes> budget, RankReport& rank) const {
  const bool died = rank.has_out_of_memory() && oom_ == OomPolicy::kRaise;
  const AllocatorConfig& own = device_.allocator().config();
  // A log that ends early may not reach what went wrong, and then every setting would seem to help.
  const RequestLog::Result baseline = requests_.Replay(card_, own, died);
  const auto fits = [budget](const RequestLog::Result& result) {
    return result.served && result.peak_reserved <= budget.value_or(kUnlimited);
  };
  Advice& advice = *rank.mutable_advice();
  advice.set_partial(died || requests_.full());
  advice.set_steps(steps_logged_);
  if (fits(baseline)) return;
  advice.set_variable(card_.profile().allocator().config_variable());
  for (const char* settings : kAlternativeSettings) {
    absl::StatusOr<AllocatorConfig> config = ParseAllocatorConfig(card_.profile(), settings);
    if (!config.ok()) continue;
    config->memory_fraction = own.memory_fraction;
    const RequestLog::Result result = requests_.Replay(card_, *config, died);
    if (!fits(result) && result.peak_reserved >= baseline.peak_reserved) continue;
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
