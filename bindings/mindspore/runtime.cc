#include "bindings/mindspore/runtime.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "simulator/session.h"
#include "tracing/status.h"

namespace dryrun::cann {
namespace {

constexpr const char* kOtherPool =
    "a dry run cannot follow the memory pool that MindSpore has chosen; GLOG_v=0 is one cause";
constexpr const char* kUntrackedMemory =
    "Kernels used memory that MindSpore did not take from its ordinary pool, so the peak "
    "may be too low.";

thread_local std::optional<Runtime::Reading> reading;

struct Roles {
  std::vector<Placed> inputs;
  std::vector<Placed> outputs;
};

// An aclnn kernel's outputs are its trailing operands that nothing has written yet. One without
// any works in place, on its first operand if its name says so, and else on any.
Roles AssignRoles(const KernelCall& call, std::vector<Placed> operands) {
  if (absl::StartsWith(call.name, "Inplace") && !operands.empty()) {
    return {operands, {operands[0]}};
  }
  const auto is_input = [](const Placed& placed) {
    return placed.contents != nullptr ? placed.contents->written()
                                      : placed.operand->value.has_value();
  };
  auto first_output = std::find_if(operands.rbegin(), operands.rend(), is_input).base();
  if (first_output == operands.begin() && operands.size() > 1) first_output = operands.end() - 1;
  if (call.output_count) first_output = operands.end() - static_cast<int>(*call.output_count);
  std::vector<Placed> outputs(first_output, operands.end());
  operands.erase(first_output, operands.end());
  return {std::move(operands), std::move(outputs)};
}

std::vector<TensorSpec> SpecsOf(std::span<const Placed> operands) {
  std::vector<TensorSpec> specs;
  for (const Placed& placed : operands) {
    if (!placed.operand->value) specs.push_back(placed.operand->Spec());
  }
  return specs;
}

std::shared_ptr<const Kernel> Prepare(const Card& card, const KernelCall& call,
                                      const Roles& roles) {
  // The older operators are other kernels than those that the records describe.
  Kernel kernel = *card.Prepare(
      {.name = call.output_count ? call.name : Card::OperatorOfCannFunction(call.name),
       .inputs = SpecsOf(roles.inputs),
       .outputs = SpecsOf(roles.outputs)});
  // Where and how the kernel runs is settled; the records say what torch_npu would do.
  kernel.has_workspace_evidence &= !kernel.runs_on_host;
  kernel.runs_on_host = kernel.legacy_if_internal_formats = false;
  kernel.legacy = call.compiles;
  std::erase_if(kernel.issues, [](const auto& issue) { return issue.kind == "cpu_fallback"; });
  // Which tensor is which argument is inferred, so a record's objection is only a finding.
  if (!absl::IsUnimplemented(kernel.support)) {
    kernel.support = absl::OkStatus();
    for (PortabilityIssue& issue : kernel.issues) issue.refused = false;
  }
  return std::make_shared<const Kernel>(std::move(kernel));
}

}  // namespace

Runtime& Runtime::Get() {
  // Never destroyed: MindSpore frees tensors during static destruction.
  static auto* const runtime = new Runtime;
  return *runtime;
}

void Runtime::Configure(Settings settings) {
  const std::scoped_lock lock(mutex_);
  thread_has_site_ = settings.thread_has_site;
  settings_ = std::move(settings);
}

Runtime::Settings Runtime::settings() {
  const std::scoped_lock lock(mutex_);
  return settings_;
}

Site Runtime::CallerSite() {
  if (thread_has_site_.load()()) last_stack_ = CurrentSite().stack;
  return {.stack = last_stack_, .scope = scope_};
}

absl::StatusOr<std::shared_ptr<Simulator>> Runtime::SimulatorWithPool() const {
  std::shared_ptr<Simulator> simulator = CurrentSimulator();
  if (simulator == nullptr) {
    return absl::FailedPreconditionError(
        "the virtual device cannot be used after its dry run has ended");
  }
  DRYRUN_RETURN_IF_ERROR(simulator->WithDevice(0, [&](Device& device) {
    if (device.dynamic_pool() != nullptr) return absl::OkStatus();
    absl::StatusOr<DynamicPoolConfig> config =
        DynamicPoolConfig::Parse(simulator->card().profile(), settings_.alloc_conf);
    DRYRUN_RETURN_IF_ERROR(config.status());
    config->sizes = settings_.sizes;
    return device.StartDynamicPool(*config);
  }));
  return simulator;
}

absl::Status Runtime::WithPool(absl::FunctionRef<void(DynamicPool&)> visit) {
  const std::scoped_lock lock(mutex_);
  const absl::StatusOr<std::shared_ptr<Simulator>> simulator = SimulatorWithPool();
  DRYRUN_RETURN_IF_ERROR(simulator.status());
  return (*simulator)->WithDevice(0, [&visit](Device& device) {
    visit(*device.dynamic_pool());
    return absl::OkStatus();
  });
}

Runtime::Location Runtime::Find(Address address, Bytes size) {
  auto after = buffers_.upper_bound(address);
  if (after == buffers_.begin()) return {};
  auto& [start, buffer] = *--after;
  const Bytes offset = address - start;
  return offset + std::max<Bytes>(size, 1) <= buffer.contents.size() ? Location{&buffer, offset}
                                                                     : Location{};
}

absl::Status Runtime::Allocate(Address address, Bytes size, bool persistent, StreamId stream) {
  Context context{.stream = stream, .site = CallerSite()};
  if (persistent) {
    ++persistent_allocations_;
    // Operators' constants live there too; parameters are tagged afterwards.
    context.category = Category::kTemporary;
  }
  context.source = persistent ? Source::kPersistentPool : Source::kCommonPool;
  const std::scoped_lock lock(mutex_);
  const absl::StatusOr<std::shared_ptr<Simulator>> simulator = SimulatorWithPool();
  DRYRUN_RETURN_IF_ERROR(simulator.status());
  const absl::StatusOr<Allocation*> allocation =
      (*simulator)->Allocate(std::max<Bytes>(size - DynamicPool::kRequestPad, 1), context);
  out_of_memory_ = absl::IsResourceExhausted(allocation.status());
  DRYRUN_RETURN_IF_ERROR(allocation.status());
  buffers_.insert_or_assign(address,
                            Buffer{*simulator, *allocation, stream, persistent, Contents(size)});
  return absl::OkStatus();
}

void Runtime::Free(Address address) {
  const std::scoped_lock lock(mutex_);
  const auto found = buffers_.find(address);
  if (found == buffers_.end()) return;
  found->second.simulator->Free(found->second.allocation);
  buffers_.erase(found);
}

absl::Status Runtime::Launch(const KernelCall& call) {
  Context context{.site = CallerSite()};
  context.source = Source::kCommonPool;
  const std::scoped_lock lock(mutex_);
  const absl::StatusOr<std::shared_ptr<Simulator>> simulator = SimulatorWithPool();
  DRYRUN_RETURN_IF_ERROR(simulator.status());
  const int64_t launch = ++launches_;
  std::vector<Placed> operands;
  std::vector<Contents*> weights;
  for (const Operand& operand : call.operands) {
    const auto [buffer, offset] = Find(operand.address);
    operands.push_back({&operand, buffer == nullptr ? nullptr : &buffer->contents, offset});
    if (buffer != nullptr) {
      buffer->last_use = launch;
      if (buffer->persistent) weights.push_back(&buffer->contents);
      if (!buffer->contents.written()) context.stream = buffer->stream;
    } else if (operand.address >= kFirstDeviceAddress && operand.elements() > 0) {
      if (buffers_.empty()) return absl::UnimplementedError(kOtherPool);
      (*simulator)->AddNote("untracked_memory", Severity::kWarning, kUntrackedMemory);
    }
  }
  const Roles roles = AssignRoles(call, std::move(operands));
  const Card& card = (*simulator)->card();
  const absl::Status status = (*simulator)->Launch(Prepare(card, call, roles), context);
  out_of_memory_ = absl::IsResourceExhausted(status);
  DRYRUN_RETURN_IF_ERROR(status);
  const GuessRule rule = card.GuessRuleOf(Card::OperatorOfCannFunction(call.name));
  if (WriteOutputs(call.name, rule, roles.inputs, roles.outputs)) return absl::OkStatus();
  // Optimizers and batch normalisation update their inputs.
  for (Contents* weight : weights) weight->Doubt();
  for (const Placed& input : roles.inputs) {
    if (roles.outputs.empty() && input.contents != nullptr) input.contents->Doubt();
  }
  return absl::OkStatus();
}

void Runtime::Copy(void* destination, const void* source, Bytes size) {
  const auto to = reinterpret_cast<Address>(destination);
  const auto from = reinterpret_cast<Address>(source);
  std::unique_lock lock(mutex_);
  const Location origin = Find(from, size);
  const Contents unknown = [size] {
    Contents contents(size);
    contents.Forget({});
    return contents;
  }();
  const Contents& original = origin.buffer == nullptr ? unknown : origin.buffer->contents;
  if (to >= kFirstDeviceAddress) {
    const auto [buffer, offset] = Find(to, size);
    if (buffer == nullptr) return;
    Contents& contents = buffer->contents;
    if (from >= kFirstDeviceAddress) {
      contents.CopyFrom(original, origin.offset, offset, size);
    } else if (std::byte* bytes = contents.Overwrite(offset, Knowledge::kExact)) {
      std::memcpy(bytes, source, size);
    }
    return;
  }
  if (from < kFirstDeviceAddress) {
    std::memmove(destination, source, size);
    return;
  }
  original.Read(origin.offset, std::span(static_cast<std::byte*>(destination), size));
  const bool guessed = original.knowledge() != Knowledge::kExact;
  lock.unlock();
  if (reading) {
    *reading = {.copied = true, .guessed = reading->guessed || guessed};
  } else {
    RecordRead("copy to host", guessed, absl::StrCat("<", FormatBytes(size), ">"));
  }
}

void Runtime::Fill(Address address, std::byte value, Bytes size) {
  const std::scoped_lock lock(mutex_);
  const auto [buffer, offset] = Find(address, size);
  if (buffer == nullptr) return;
  if (std::byte* bytes = buffer->contents.Overwrite(offset, Knowledge::kExact)) {
    std::fill_n(bytes, size, value);
  }
}

void Runtime::Receive(Address received, Address sent) {
  const std::scoped_lock lock(mutex_);
  const Location to = Find(received);
  const Location from = Find(sent);
  if (to.buffer == nullptr) return;
  Contents& contents = to.buffer->contents;
  // Only an allocation that holds nothing yet is known to be the receiver's from start to end.
  if (from.buffer != nullptr && !contents.written() && to.offset == 0) {
    const Contents& source = from.buffer->contents;
    contents.CopyFrom(source, from.offset, 0,
                      std::min(contents.size(), source.size() - from.offset));
  }
  contents.Doubt();
}

void Runtime::GuessShape(const std::string& operation, const Shape& shape) {
  RecordRead(Card::OperatorOfCannFunction(operation), /*guessed=*/true,
             absl::StrCat("<a tensor of shape [", absl::StrJoin(shape, ", "), "]>"));
}

void Runtime::BeginReading() { reading.emplace(); }

Runtime::Reading Runtime::EndReading() {
  return std::exchange(reading, std::nullopt).value_or(Reading{});
}

void Runtime::RecordRead(const std::string& operation, bool guessed, const std::string& value) {
  Record({CallerSite().stack, operation, guessed, value});
}

void Runtime::Record(Read read) {
  if (!thread_has_site_.load()()) {
    const std::scoped_lock lock(mutex_);
    reads_by_workers_.push_back(std::move(read));
  } else if (const std::shared_ptr<Simulator> simulator = CurrentSimulator()) {
    simulator->host_reads().Record({read.stack, read.operation, read.guessed},
                                   [&read] { return read.value; });
  }
}

void Runtime::Synchronize() {
  CallerSite();
  std::unique_lock lock(mutex_);
  std::vector<Read> reads = std::exchange(reads_by_workers_, {});
  lock.unlock();
  for (Read& read : reads) Record(std::move(read));
}

void Runtime::Tag(Address address, Category category, ScopeId scope) {
  const std::scoped_lock lock(mutex_);
  if (const Buffer* buffer = Find(address).buffer) {
    buffer->simulator->Tag(buffer->allocation, category, scope);
  }
}

int64_t Runtime::LastUse(Address address) {
  const std::scoped_lock lock(mutex_);
  const Buffer* buffer = Find(address).buffer;
  return buffer == nullptr ? 0 : buffer->last_use;
}

}  // namespace dryrun::cann
