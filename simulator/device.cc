#include "simulator/device.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "simulator/allocator/dynamic_pool.h"
#include "simulator/analysis/analysis.h"
#include "simulator/profile.pb.h"
#include "simulator/roofline.h"
#include "tracing/report.pb.h"
#include "tracing/status.h"

namespace dryrun {

Device::Device(Card card, const Options& options)
    : card_(std::move(card)),
      options_(options),
      driver_(card_.capacity(), card_.profile().allocator().reuses_addresses(), options.index),
      allocator_(options.allocator, driver_, timeline_),
      analysis_(std::make_unique<Analysis>(*this, card_, options)),
      outside_(card_.runtime_overhead()) {
  driver_.Occupy(outside_);
  allocator_.hooks().on_empty_cache = [this] {
    ReleaseSeparateWorkspaces();
    analysis_->OnOutsideBytes(outside_);
    analysis_->requests().RecordEmptyCache();
  };
  allocator_.hooks().on_pool_release = [this](PoolId pool) {
    analysis_->requests().RecordPoolRelease(pool);
  };
  allocator_.hooks().on_event = [this](const AllocatorEvent& event) {
    analysis_->OnEvent(event);
    if (on_event_) on_event_(event);
  };
  NotePeaks();
}

Device::~Device() = default;

absl::Status Device::StartDynamicPool(const DynamicPoolConfig& config) {
  const absl::StatusOr<Bytes> budget = config.Budget(driver_.available());
  DRYRUN_RETURN_IF_ERROR(budget.status());
  const Bytes withheld = driver_.available() - *budget;
  driver_.Occupy(withheld);
  outside_ += withheld;
  dynamic_pool_ = std::make_unique<DynamicPool>(config, driver_, allocator_.hooks());
  NotePeaks();
  return absl::OkStatus();
}

absl::StatusOr<Allocation*> Device::Allocate(Bytes size, const Context& context) {
  // A run that carries on past a failure must also stop somewhere, or its counters would overflow.
  if (size >= CachingAllocator::kImpossibleRequest - ReservedBytes()) {
    const std::string message = absl::AsciiStrToUpper(card_.profile().device_type()) +
                                " out of memory. Tried to allocate more than 1EB memory.";
    OutOfMemory(size, context, message).IgnoreError();
    return absl::ResourceExhaustedError(message);
  }
  const AllocationRequest request{
      .size = size,
      .stream = context.stream,
      .pool = active_pools_.empty() ? PoolId::kDefault : active_pools_.back(),
      .stack = context.site.stack};
  const bool caching = context.source == Source::kCachingAllocator;
  const auto attempt = [&] {
    if (caching) analysis_->requests().Begin(request);
    return caching ? allocator_.Allocate(request)
                   : dynamic_pool_->Allocate(request, context.source == Source::kPersistentPool);
  };
  Block* block = attempt();
  if (block == nullptr) {
    DRYRUN_RETURN_IF_ERROR(OutOfMemory(size, context,
                                       caching ? allocator_.OutOfMemoryText(size, options_.index)
                                               : dynamic_pool_->OutOfMemoryText(size)));
    block = attempt();
  }
  recovered_ = failure_.has_value() && options_.oom == OomPolicy::kRaise;
  NotePeaks();
  Allocation* allocation = ledger_.Add(block, context.site, context.category);
  allocation->device = options_.index;
  analysis_->OnAllocate(*allocation);
  return allocation;
}

void Device::Free(Allocation* allocation) {
  analysis_->OnFree(*allocation);
  if (dynamic_pool_ != nullptr && dynamic_pool_->Owns(*allocation->block)) {
    dynamic_pool_->Free(allocation->block);
  } else {
    allocator_.Free(allocation->block);
  }
  ledger_.Remove(allocation);
}

void Device::EnterPhase(Phase phase) {
  analysis_->OnPhase(phase);
  ledger_.EnterPhase(phase);
}

void Device::CompleteStep() {
  analysis_->OnStep();
  ledger_.CompleteStep();
}

void Device::RestartSteps() {
  analysis_->RestartSteps();
  ledger_.RestartSteps();
  if (failure_) failure_->step = 1;
}

// OK if the run carries on, in which case no later request fails. A program that gets the error may
// recover from it, so there the latest failure is the one that matters.
absl::Status Device::OutOfMemory(Bytes requested, const Context& context,
                                 const std::string& message) {
  if (!failure_ || options_.oom == OomPolicy::kRaise) {
    failure_ = {context.site.stack, ledger_.step(), ledger_.phase(), requested, message};
  }
  recovered_ = false;
  if (options_.oom == OomPolicy::kRaise) return absl::ResourceExhaustedError(message);
  if (dynamic_pool_ != nullptr) driver_.Overcommit();
  driver_.MakeElastic();
  return absl::OkStatus();
}

absl::Status Device::Launch(const Kernel& kernel, const Context& context) {
  if (kernel.uses_blas) DRYRUN_RETURN_IF_ERROR(EnsureBlasWorkspace(context));
  if (!kernel.requests.empty() && !options_.separate_workspaces) {
    DRYRUN_RETURN_IF_ERROR(MakeRequests(kernel.requests, context));
  } else if (kernel.workspace > 0) {
    DRYRUN_RETURN_IF_ERROR(UseWorkspace(kernel.workspace, context));
  }
  if (!options_.keeps_blas_workspace) ReleaseBlasWorkspaces();
  if (capturing()) {
    if (kernel.activity != Activity::kComputing) captured_transfers_.push_back(kernel);
    return absl::OkStatus();
  }
  const Seconds duration = context.DurationOf(kernel);
  timeline_.Launch(context.stream, duration);
  analysis_->OnLaunch(kernel, context, duration);
  return absl::OkStatus();
}

void Device::Copy(Bytes bytes, bool to_host, const Context& context) {
  const Kernel copy{.operation = {to_host ? "copy to the host" : "copy to the card"},
                    .duration = CopySeconds(card_, bytes),
                    .activity = Activity::kCopying};
  // It asks for no memory.
  Launch(copy, context).IgnoreError();
}

absl::Status Device::UseWorkspace(Bytes size, const Context& context) {
  if (!options_.separate_workspaces || context.source != Source::kCachingAllocator) {
    Context temporary = context;
    temporary.category = Category::kTemporary;
    const absl::StatusOr<Allocation*> workspace = Allocate(size, temporary);
    if (workspace.ok()) Free(*workspace);
    return workspace.status();
  }
  Bytes& held = separate_workspaces_[context.stream];
  const Bytes needed = RoundUp(size + allocator_.config().request_pad, kSegmentUnit);
  if (needed <= held) return absl::OkStatus();
  timeline_.Synchronize();
  driver_.Release(held);
  outside_ -= std::exchange(held, 0);
  if (!driver_.Acquire(needed)) {
    DRYRUN_RETURN_IF_ERROR(OutOfMemory(
        size, context,
        absl::StrFormat("NPU out of memory. NPUWorkspaceAllocator tried to allocate %s(NPU %d; %s "
                        "total capacity; %s free). If you want to reduce memory usage, take a try "
                        "to set the environment variable TASK_QUEUE_ENABLE=1.",
                        FormatBytes(needed), options_.index, FormatBytes(driver_.capacity()),
                        FormatBytes(driver_.available()))));
    driver_.Occupy(needed);
  }
  outside_ += held = needed;
  NotePeaks();
  return absl::OkStatus();
}

absl::Status Device::MakeRequests(const std::vector<Bytes>& requests, const Context& context) {
  Context temporary = context;
  temporary.category = Category::kTemporary;
  // Newest first.
  absl::InlinedVector<std::pair<Bytes, Allocation*>, 8> held;
  absl::Status status;
  for (const Bytes size : requests) {
    if (size > 0) {
      const absl::StatusOr<Allocation*> allocation = Allocate(size, temporary);
      status = allocation.status();
      if (!status.ok()) break;
      held.emplace(held.begin(), size, *allocation);
    } else if (auto* done = std::ranges::find(held, -size, &std::pair<Bytes, Allocation*>::first);
               done != held.end()) {
      Free(done->second);
      held.erase(done);
    }
  }
  for (const auto& [size, allocation] : held) Free(allocation);
  return status;
}

absl::Status Device::HoldOutside(Bytes size, const Context& context, absl::string_view purpose) {
  if (!driver_.Acquire(size)) {
    DRYRUN_RETURN_IF_ERROR(OutOfMemory(
        size, context,
        absl::StrFormat(
            "%s out of memory. Tried to allocate %s for %s (%s total capacity; %s free).",
            absl::AsciiStrToUpper(card_.profile().device_type()), FormatBytes(size), purpose,
            FormatBytes(driver_.capacity()), FormatBytes(driver_.available()))));
    driver_.Occupy(size);
  }
  outside_ += size;
  NotePeaks();
  return absl::OkStatus();
}

void Device::ReleaseOutside(Bytes size) {
  driver_.Release(size);
  outside_ -= size;
}

void Device::ReleaseSeparateWorkspaces() {
  for (const auto& [stream, held] : std::exchange(separate_workspaces_, {})) {
    driver_.Release(held);
    outside_ -= held;
  }
}

absl::Status Device::EnsureBlasWorkspace(const Context& context) {
  Allocation*& held = blas_workspaces_[{context.stream, ledger_.phase() == Phase::kBackward}];
  const Bytes size = options_.blas_workspace.value_or(card_.profile().blas_workspace_bytes());
  if (held != nullptr || size == 0) return absl::OkStatus();
  Context temporary = context;
  temporary.category = Category::kTemporary;
  const absl::StatusOr<Allocation*> workspace = Allocate(size, temporary);
  if (workspace.ok()) held = *workspace;
  return workspace.status();
}

void Device::ReleaseBlasWorkspaces() {
  for (const auto& [owner, held] : blas_workspaces_) {
    if (held != nullptr) Free(held);
  }
  blas_workspaces_.clear();
}

absl::Status Device::BeginCapture(StreamId stream, PoolId pool) {
  const char* refusal = nullptr;
  if (capturing()) {
    refusal = "A graph is already being captured on this card.";
  } else if (options_.separate_workspaces) {
    refusal =
        "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture, please export "
        "TASK_QUEUE_ENABLE=1/0.";
  } else if (allocator_.config().expandable_pinned_memory) {
    refusal = "ACLGraph capture is not supported when pin_memory_expandable_segments=True.";
  } else if (stream == StreamId::kDefault) {
    refusal = card_.is_cuda() ? "CUDA graphs must be captured on a non-default stream."
                              : "NPU graphs must be captured on a non-default stream.";
  }
  if (refusal != nullptr) return absl::FailedPreconditionError(refusal);
  capture_ = {stream, pool};
  allocator_.RetainPool(pool);
  allocator_.SetCapturing(true);
  analysis_->requests().RecordCapture(true);
  BeginPool(pool);
  return absl::OkStatus();
}

absl::Status Device::EndCapture(StreamId stream) {
  if (!capture_) return absl::FailedPreconditionError("No graph is being captured.");
  if (stream != capture_->first) {
    return absl::FailedPreconditionError("Capture must end on the same stream it began on.");
  }
  EndPool(capture_->second);
  allocator_.SetCapturing(false);
  analysis_->requests().RecordCapture(false);
  capture_.reset();
  return absl::OkStatus();
}

absl::Status Device::CheckHostMayWait() const {
  if (!capturing()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "operation not permitted when stream is capturing: the host cannot wait for the card, or "
      "read a tensor's value, during a graph capture");
}

Bytes Device::ReservedBytes() const {
  return allocator_.stats().reserved_bytes.all.current +
         (dynamic_pool_ == nullptr ? 0 : dynamic_pool_->reserved().current);
}

void Device::NotePeaks() {
  const Bytes reserved = ReservedBytes();
  peak_reserved_ = std::max(peak_reserved_, reserved);
  peak_total_ = std::max(peak_total_, reserved + outside_);
  analysis_->OnOutsideBytes(outside_);
}

void Device::Describe(RankReport& report) const {
  report.set_device_index(options_.index);
  report.set_peak_allocated_bytes(ledger_.peak_bytes());
  report.set_peak_reserved_bytes(peak_reserved_);
  report.set_outside_allocator_bytes(peak_total_ - peak_reserved_);
  report.set_capacity_bytes(driver_.capacity());
  report.set_headroom_bytes(driver_.capacity() - peak_total_);
  report.set_allocation_retries(allocator_.stats().num_alloc_retries);
  traffic_.Describe(report);
  Peak& peak = *report.mutable_peak();
  ledger_.Describe(peak);
  peak.set_fragmentation_bytes(peak_reserved_ - ledger_.peak_bytes());
  peak.set_runtime_overhead_bytes(report.outside_allocator_bytes());
  if (dynamic_pool_ != nullptr) {
    DynamicPoolReport& pool = *report.mutable_dynamic_pool();
    pool.set_vmm(dynamic_pool_->config().vmm);
    pool.set_budget_bytes(dynamic_pool_->budget());
    pool.set_peak_without_fragments_bytes(ledger_.peak_bytes());
    pool.set_peak_with_fragments_bytes(dynamic_pool_->peak_with_fragments());
  }
  if (!failure_) return;
  dryrun::OutOfMemory& failure = *report.mutable_out_of_memory();
  failure.set_location(LocationOf(failure_->stack));
  failure.set_step(failure_->step);
  failure.set_phase(NameOf(failure_->phase));
  failure.set_requested_bytes(failure_->requested);
  failure.set_message(failure_->message);
}

}  // namespace dryrun
