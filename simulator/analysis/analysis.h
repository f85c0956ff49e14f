// Watches one Device to answer what its peak alone cannot: which allocator setting would help, what
// grows every step, how long a step takes and how memory moved. Not thread-safe.
//
// What is always on costs a bounded amount of host memory. The history and the kernel trace cost
// more, and are off until an output asks for them.
#pragma once

#include <memory>
#include <optional>

#include "simulator/analysis/growth.h"
#include "simulator/analysis/history.h"
#include "simulator/analysis/settling.h"
#include "simulator/analysis/step_clock.h"
#include "simulator/device.h"
#include "simulator/replay/request_log.h"
#include "tracing/kernel_trace.h"

namespace dryrun {

class Report;

class Analysis {
 public:
  // `device` must outlive the analysis.
  Analysis(Device& device, Card card, const Device::Options& options)
      : device_(device), card_(std::move(card)), index_(options.index), oom_(options.oom) {}

  // Must come before the first allocation.
  void KeepHistory();
  // Null turns it off.
  void set_kernel_trace(KernelTrace* trace) { kernel_trace_ = trace; }

  RequestLog& requests() { return requests_; }
  void OnEvent(const AllocatorEvent& event);
  void OnOutsideBytes(Bytes bytes);
  // After the ledger has added it.
  void OnAllocate(const Allocation& allocation);
  // These three before the allocator or the ledger hears of it.
  void OnFree(const Allocation& allocation);
  void OnPhase(Phase phase);
  void OnStep();
  void RestartSteps();
  // What this stack allocates is meant to grow, as a KV cache is.
  void ExpectGrowth(StackId stack) { growth_.Expect(stack); }
  // After the timeline has queued it.
  void OnLaunch(const Kernel& kernel, const Context& context, Seconds duration);
  // The card, or for no span its host, had to wait for other ranks from `start` on.
  void OnWait(std::optional<StepClock::SpanId> span, Seconds start, Seconds delay);
  bool settled() const { return settling_.settled(); }
  StepClock& clock() { return clock_; }
  // Of the latest launch.
  StepClock::SpanId last_span() const { return last_span_; }

  // `rank` must already have its figures, and `report` its limits. If the card overflowed, the
  // figures become those on the smallest card that does not.
  void Describe(Report& report, RankReport& rank) const;

 private:
  void FindNeed(const RequestLog::Result& replayed, Report& report, RankReport& rank) const;
  void Advise(const RequestLog::Result& baseline, const Report& report, RankReport& rank) const;

  Device& device_;
  const Card card_;
  const int index_;
  const OomPolicy oom_;
  RequestLog requests_;
  GrowthDetector growth_;
  SettlingDetector settling_;
  std::unique_ptr<HistoryRecorder> history_;
  KernelTrace* kernel_trace_ = nullptr;
  Bytes outside_ = 0;
  int64_t steps_ = 0;
  int64_t steps_logged_ = 0;
  StepClock clock_;
  StepClock::SpanId last_span_ = -1;
};

}  // namespace dryrun
