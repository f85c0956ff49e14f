#include "simulator/simulator.h"

#include <algorithm>
#include <cstdlib>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "simulator/allocator/dynamic_pool.h"
#include "simulator/analysis/analysis.h"
#include "simulator/profile.pb.h"
#include "tracing/status.h"
#include "tracing/trace_file.h"

namespace dryrun {
namespace {

bool VariableIs(const char* name, absl::string_view value) {
  return absl::NullSafeStringView(std::getenv(name)) == value;
}

// CUBLAS_WORKSPACE_CONFIG lists pairs as ":KiB:count". With none, PyTorch takes its default.
std::optional<Bytes> ConfiguredBlasWorkspace() {
  const std::vector<absl::string_view> fields =
      absl::StrSplit(absl::NullSafeStringView(std::getenv("CUBLAS_WORKSPACE_CONFIG")), ':');
  std::optional<Bytes> total;
  for (size_t i = 1; i + 1 < fields.size(); i += 2) {
    uint32_t kibibytes = 0;
    uint32_t count = 0;
    if (!absl::SimpleAtoi(fields[i], &kibibytes) || !absl::SimpleAtoi(fields[i + 1], &count)) break;
    total = total.value_or(0) + kKiB * kibibytes * count;
  }
  return total;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Simulator>> Simulator::Create(SimulatorOptions options) {
  absl::StatusOr<Card> card = Card::Load(options.device, options.card);
  if (!card.ok()) return card.status();
  return std::shared_ptr<Simulator>(new Simulator(std::move(options), *std::move(card)));
}

Simulator::Simulator(SimulatorOptions options, Card card)
    : options_(std::move(options)),
      card_(std::move(card)),
      host_reads_(options_.warn),
      jit_compile_(card_.profile().jit_compile()),
      internal_formats_(card_.profile().internal_formats()) {}

Simulator::~Simulator() {
  StopTrace().IgnoreError();
  StopKernelTrace().IgnoreError();
}

void Simulator::SetReleaseTraits(ReleaseTraits traits) {
  const std::scoped_lock lock(mutex_);
  release_ = std::move(traits);
}

absl::StatusOr<AllocatorConfig> Simulator::ReadAllocatorConfig() const {
  Profile profile = card_.profile();
  auto& keys = *profile.mutable_allocator()->mutable_config_key();
  for (const std::string& unknown : release_.unknown_allocator_keys) {
    keys.erase(std::remove(keys.begin(), keys.end(), unknown), keys.end());
  }
  if (!release_.reads_common_allocator_variable) {
    const char* own = std::getenv(profile.allocator().config_variable().c_str());
    return ParseAllocatorConfig(profile, absl::NullSafeStringView(own));
  }
  const absl::StatusOr<std::string> settings = AllocatorSettingsFromEnvironment(profile);
  DRYRUN_RETURN_IF_ERROR(settings.status());
  return ParseAllocatorConfig(profile, *settings);
}

absl::Status Simulator::EnsureDevice(int index) {
  if (index < 0 || index >= kMaxDevices) {
    return absl::OutOfRangeError(absl::StrCat("invalid device index ", index));
  }
  if (devices_[index] != nullptr) return absl::OkStatus();
  const absl::StatusOr<AllocatorConfig> config = ReadAllocatorConfig();
  DRYRUN_RETURN_IF_ERROR(config.status());
  const bool separate_workspaces = card_.profile().allocator().workspace_allocator() &&
                                   VariableIs("TASK_QUEUE_ENABLE", "2") &&
                                   !VariableIs("ASCEND_LAUNCH_BLOCKING", "1");
  const bool keeps_blas_workspace =
      release_.keeps_blas_workspace || VariableIs("TORCH_CUBLAS_WORKSPACE_CACHE", "1");
  devices_[index] = std::make_unique<Device>(
      card_, Device::Options{index, *config, options_.oom, separate_workspaces,
                             ConfiguredBlasWorkspace(), keeps_blas_workspace});
  Device& device = *devices_[index];
  if (options_.level == 0) device.driver().Overcommit();
  for (int64_t step = 0; step < steps_; ++step) device.ledger().CompleteStep();
  device.ledger().EnterPhase(phase_);
  ConnectTrace(index);
  return absl::OkStatus();
}

absl::StatusOr<Allocation*> Simulator::Allocate(Bytes size, const Context& context) {
  if (const auto observe = allocation_observer_.load(std::memory_order_relaxed)) observe();
  const std::scoped_lock lock(mutex_);
  DRYRUN_RETURN_IF_ERROR(EnsureDevice(context.device));
  return devices_[context.device]->Allocate(size, context);
}

void Simulator::Free(Allocation* allocation) {
  const std::scoped_lock lock(mutex_);
  devices_[allocation->device]->Free(allocation);
}

void Simulator::Tag(Allocation* allocation, Category category, ScopeId scope) {
  const std::scoped_lock lock(mutex_);
  allocation->category = category;
  allocation->tagged = true;
  if (category == Category::kKvCache) {
    devices_[allocation->device]->analysis().ExpectGrowth(allocation->site.stack);
  }
  if (scope != ScopeId::kNone) allocation->site.scope = scope;
}

absl::Status Simulator::Launch(const std::shared_ptr<const Kernel>& kernel,
                               const Context& context) {
  const std::scoped_lock lock(mutex_);
  DRYRUN_RETURN_IF_ERROR(EnsureDevice(context.device));
  if (!context.checked) DRYRUN_RETURN_IF_ERROR(Admit(kernel, context));
  Device& device = *devices_[context.device];
  ++launches_;
  evidence_.Record(*kernel, device.ledger().bytes(), context.site.stack);
  return device.Launch(*kernel, context);
}

absl::Status Simulator::Check(const std::shared_ptr<const Kernel>& kernel, const Context& context) {
  const std::scoped_lock lock(mutex_);
  DRYRUN_RETURN_IF_ERROR(EnsureDevice(context.device));
  // Its parts are what jit_compile counts.
  return jit_compile_ && kernel->issues.empty() ? absl::OkStatus() : Admit(kernel, context);
}

absl::Status Simulator::Admit(const std::shared_ptr<const Kernel>& kernel, const Context& context) {
  if (!options_.report_refusals) DRYRUN_RETURN_IF_ERROR(kernel->support);
  const Device& device = *devices_[context.device];
  if (kernel->runs_on_host) {
    DRYRUN_RETURN_IF_ERROR(device.CheckHostMayWait());
    if (VariableIs("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")) {
      return absl::UnimplementedError(
          absl::StrCat("the operator ", kernel->operation.name, " has no kernel on ", card_.name(),
                       ", and TORCH_NPU_FALLBACK_CPU_DISABLE=1 forbids running it on the CPU"));
    }
  } else if (jit_compile_ || kernel->legacy ||
             (kernel->legacy_if_internal_formats && internal_formats_)) {
    if (device.capturing()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "Cannot run aclop operators during NPU graph capture. Current working aclop is ",
          kernel->operation.name, ". Try torch.npu.config.allow_internal_format = False."));
    }
    compile_log_.Record(kernel, context.site, phase_);
  }
  for (const PortabilityIssue& issue : kernel->issues) Tally(issue, context.site.stack);
  if (!kernel->rule_error.empty()) {
    notes_.try_emplace(absl::StrCat("A rule for ", kernel->operation.name,
                                    " could not be applied: ", kernel->rule_error, "."),
                       "rule_failed", Severity::kCaveat);
  }
  return absl::OkStatus();
}

absl::Status Simulator::WithDevice(int index, absl::FunctionRef<absl::Status(Device&)> visit) {
  const std::scoped_lock lock(mutex_);
  DRYRUN_RETURN_IF_ERROR(EnsureDevice(index));
  return visit(*devices_[index]);
}

void Simulator::EnterPhase(Phase phase) {
  std::unique_lock lock(mutex_);
  // What looked like inference was part of training's first step.
  if (phase >= Phase::kBackward && step_kind_ > StepKind::kMarked) {
    lock.unlock();
    RestartSteps();
    lock.lock();
  }
  phase_ = phase;
  trained_ |= phase >= Phase::kBackward;
  for (const auto& device : devices_) {
    if (device != nullptr) device->EnterPhase(phase);
  }
}

void Simulator::CompleteStep(StepKind kind) {
  const std::scoped_lock lock(mutex_);
  if (trained_ && kind > StepKind::kMarked) return;
  step_kind_ = steps_++ == 0 ? kind : std::min(step_kind_, kind);
  trained_ |= kind == StepKind::kOptimizer;
  compile_log_.CompleteStep();
  for (const auto& device : devices_) {
    if (device != nullptr) device->CompleteStep();
  }
}

void Simulator::RestartSteps() {
  const std::scoped_lock lock(mutex_);
  steps_ = 0;
  step_kind_ = StepKind::kOptimizer;
  compile_log_.RestartSteps();
  for (const auto& device : devices_) {
    if (device != nullptr) device->RestartSteps();
  }
}

void Simulator::RecordInputs(const std::string& module, const std::string& shapes,
                             int64_t elements) {
  const std::scoped_lock lock(mutex_);
  InputTally& tally = inputs_[module];
  const std::pair call(elements, shapes);
  if (tally.calls == 0 || call < tally.smallest) tally.smallest = call;
  if (tally.calls == 0 || call > tally.largest) tally.largest = call;
  ++tally.calls;
}

void Simulator::Record(GraphCompilerEvent event) {
  const std::scoped_lock lock(mutex_);
  compile_log_.Record(std::move(event));
}

void Simulator::AddIssue(const PortabilityIssue& issue, StackId stack) {
  const std::scoped_lock lock(mutex_);
  Tally(issue, stack);
}

void Simulator::Tally(const PortabilityIssue& issue, StackId stack) {
  IssueTally& tally = issues_[{stack, issue.kind, issue.message}];
  ++tally.count;
  tally.refused |= issue.refused;
  tally.bytes = std::max(tally.bytes, issue.bytes);
}

void Simulator::AddNote(const std::string& code, Severity severity, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  notes_.try_emplace(text, code, severity);
}

void Simulator::AddDiversion(const std::string& action, const std::string& target) {
  const std::scoped_lock lock(mutex_);
  diversions_.emplace(action, target);
}

absl::Status Simulator::StartTrace(const std::string& path) {
  DRYRUN_RETURN_IF_ERROR(StopTrace());
  absl::StatusOr<std::unique_ptr<TraceWriter>> writer = TraceWriter::Create(path);
  DRYRUN_RETURN_IF_ERROR(writer.status());
  const std::scoped_lock lock(mutex_);
  trace_ = *std::move(writer);
  for (int index = 0; index < kMaxDevices; ++index) ConnectTrace(index);
  return absl::OkStatus();
}

absl::Status Simulator::StopTrace() {
  const std::scoped_lock lock(mutex_);
  const std::unique_ptr<TraceWriter> writer = std::move(trace_);
  for (int index = 0; index < kMaxDevices; ++index) ConnectTrace(index);
  return writer == nullptr ? absl::OkStatus() : writer->Flush();
}

absl::Status Simulator::StartKernelTrace(const std::string& path) {
  DRYRUN_RETURN_IF_ERROR(StopKernelTrace());
  absl::StatusOr<std::unique_ptr<KernelTrace>> writer = KernelTrace::Create(path);
  DRYRUN_RETURN_IF_ERROR(writer.status());
  const std::scoped_lock lock(mutex_);
  kernel_trace_ = *std::move(writer);
  for (int index = 0; index < kMaxDevices; ++index) ConnectTrace(index);
  return absl::OkStatus();
}

absl::Status Simulator::StopKernelTrace() {
  const std::scoped_lock lock(mutex_);
  const std::unique_ptr<KernelTrace> writer = std::move(kernel_trace_);
  if (writer == nullptr) return absl::OkStatus();
  for (int index = 0; index < kMaxDevices; ++index) ConnectTrace(index);
  if (writer->full()) {
    notes_.try_emplace(
        absl::StrCat("The trace has only the first ", KernelTrace::kMostKernels, " kernels."),
        "trace_cut_short", Severity::kCaveat);
  }
  return writer->Close();
}

void Simulator::KeepHistory() {
  const std::scoped_lock lock(mutex_);
  keep_history_ = true;
  for (int index = 0; index < kMaxDevices; ++index) ConnectTrace(index);
}

void Simulator::ConnectTrace(int index) {
  if (devices_[index] == nullptr) return;
  if (keep_history_) devices_[index]->analysis().KeepHistory();
  devices_[index]->analysis().set_kernel_trace(kernel_trace_.get());
  auto& on_event = devices_[index]->on_event();
  on_event = nullptr;
  if (trace_ == nullptr) return;
  on_event = [writer = trace_.get(), index](const AllocatorEvent& event) {
    TraceEvent& entry = writer->Add(event.stack);
    entry.set_action(static_cast<TraceEvent::Action>(event.action));
    entry.set_device(index);
    entry.set_address(event.address);
    entry.set_size(event.size);
    entry.set_stream(static_cast<int64_t>(event.stream));
  };
}

absl::Status Simulator::TakeSnapshot(bool with_history, Snapshot& snapshot) {
  const std::scoped_lock lock(mutex_);
  absl::flat_hash_set<uint32_t> stacks;
  for (int index = 0; index < kMaxDevices; ++index) {
    if (devices_[index] == nullptr) continue;
    devices_[index]->allocator().AddSegmentsTo(snapshot, index);
    if (const DynamicPool* pool = devices_[index]->dynamic_pool()) {
      for (const auto& entry : pool->segments()) AddSegmentTo(snapshot, entry.second.head, index);
    }
  }
  for (const SnapshotSegment& segment : snapshot.segments()) {
    for (const SnapshotBlock& block : segment.blocks()) stacks.insert(block.stack());
  }
  for (const uint32_t stack : stacks) *snapshot.add_stacks() = ToTraceStack(StackId{stack});
  if (!with_history || trace_ == nullptr) return absl::OkStatus();
  DRYRUN_RETURN_IF_ERROR(trace_->Flush());
  return ReadTrace(trace_->path(), snapshot);
}

bool Simulator::HasSettled() {
  const std::scoped_lock lock(mutex_);
  bool any_used = false;
  for (const auto& device : devices_) {
    if (device == nullptr || !device->used()) continue;
    if (!device->analysis().settled()) return false;
    any_used = true;
  }
  return any_used && std::ranges::all_of(inputs_, [](const auto& module) {
           return module.second.smallest == module.second.largest;
         });
}

Simulator::Progress Simulator::progress() {
  const std::scoped_lock lock(mutex_);
  Progress result{.steps = steps_, .launches = launches_};
  for (const auto& device : devices_) {
    if (device == nullptr) continue;
    result.peak_reserved = std::max(result.peak_reserved, device->peak_reserved_bytes());
  }
  return result;
}

}  // namespace dryrun
