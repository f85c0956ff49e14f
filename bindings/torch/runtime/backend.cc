#include "bindings/torch/runtime/backend.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>

#include <array>
#include <map>

#include "simulator/session.h"

namespace dryrun::pytorch {
namespace {

Backend backend;
std::atomic<int> visible_devices = 1;
std::atomic<int> addressable_devices = 1;

// The runs, as generations of the session, in which this process and its parent used the card.
std::atomic<uint64_t> used_in = 0;
std::atomic<uint64_t> parent_used_in = 0;

struct ThreadState {
  uint64_t generation = 0;
  std::shared_ptr<Simulator> simulator;
  c10::DeviceIndex device = 0;
  std::array<StreamId, Simulator::kMaxDevices> streams{};
  bool in_optimizer = false;
};

ThreadState& GetThreadState() {
  // Never destroyed: a thread's tensors may outlive its thread-local objects.
  thread_local auto* const state = new ThreadState;
  return *state;
}

bool InBackward() { return torch::autograd::get_current_graph_task_id() != -1; }

Phase PhaseAt(const Site& site, Phase before) {
  if (InBackward()) return Phase::kBackward;
  if (GetThreadState().in_optimizer) return Phase::kOptimizer;
  const bool setting_up = before == Phase::kSetup && site.scope == ScopeId::kNone;
  return setting_up || site.converting_weights ? Phase::kSetup : Phase::kForward;
}

void RefuseFork(Simulator& simulator) {
  const std::string kind = backend.is_cuda() ? "CUDA" : "NPU";
  const std::string message =
      c10::str("Cannot re-initialize ", kind, " in forked subprocess. To use ", kind,
               " with multiprocessing, you must use the 'spawn' start method");
  const Kernel refusal{.support = absl::FailedPreconditionError(message),
                       .issues = {{.kind = "fork", .message = message, .refused = true}}};
  Check(simulator.Check(std::make_shared<const Kernel>(refusal), {.site = CurrentSite()}));
}

}  // namespace

void ChooseBackend(bool cuda) {
  pthread_atfork(nullptr, nullptr, [] { parent_used_in = used_in.load(); });
  if (cuda)
    backend = {c10::DeviceType::CUDA, c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA};
}

const Backend& GetBackend() { return backend; }

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  TORCH_CHECK_WITH(OutOfMemoryError, !absl::IsResourceExhausted(status), message);
  TORCH_CHECK_NOT_IMPLEMENTED(!absl::IsUnimplemented(status), message);
  TORCH_CHECK_VALUE(!absl::IsInvalidArgument(status), message);
  TORCH_CHECK(false, message);
}

const std::shared_ptr<Simulator>& SimulatorIfAny() {
  ThreadState& state = GetThreadState();
  if (const uint64_t generation = SessionGeneration(); generation != state.generation) {
    state.generation = generation;
    state.simulator = CurrentSimulator();
  }
  return state.simulator;
}

Simulator& GetSimulator() {
  Simulator* simulator = SimulatorIfAny().get();
  TORCH_CHECK(simulator != nullptr, "the virtual ", c10::DeviceTypeName(backend.type, true),
              " device cannot be used after its dry run has ended");
  return *simulator;
}

void SetDeviceCounts(int visible, int addressable) {
  visible_devices = std::min(visible, Simulator::kMaxDevices);
  addressable_devices = std::min(addressable, Simulator::kMaxDevices);
}

int VisibleDevices() { return SimulatorIfAny() == nullptr ? 0 : visible_devices.load(); }

bool IsInBadFork() { return parent_used_in != 0 && parent_used_in == SessionGeneration(); }

void ResetThread() { GetThreadState() = {}; }

c10::DeviceIndex Resolve(c10::DeviceIndex index) {
  if (index < 0) return GetThreadState().device;
  if (index < visible_devices) return index;
  TORCH_CHECK(index < addressable_devices,
              "invalid device ordinal: ", c10::Device(backend.type, index),
              " is beyond this host's ", addressable_devices.load(), " cards");
  GetSimulator().AddNote(c10::str("The program names ", c10::Device(backend.type, index),
                                  ", so its host must have that many cards."));
  return index;
}

void SetCurrentDevice(c10::DeviceIndex index) { GetThreadState().device = index; }

StreamId& CurrentStream(c10::DeviceIndex index) { return GetThreadState().streams.at(index); }

void WithDevice(c10::DeviceIndex index, absl::FunctionRef<void(Device&)> visit) {
  Check(GetSimulator().WithDevice(Resolve(index), [visit](Device& device) {
    visit(device);
    return absl::OkStatus();
  }));
}

void WaitForStream(c10::DeviceIndex index, StreamId stream) {
  WithDevice(index, [stream](Device& device) {
    Check(device.CheckHostMayWait());
    device.timeline().HostWait(device.timeline().Record(stream));
  });
}

Context CurrentContext(c10::DeviceIndex index) {
  Simulator& simulator = GetSimulator();
  if (IsInBadFork()) RefuseFork(simulator);
  used_in.store(GetThreadState().generation, std::memory_order_relaxed);
  Context context{.device = index, .stream = CurrentStream(index), .site = CurrentSite()};
  const Phase phase = PhaseAt(context.site, simulator.phase());
  simulator.SetPhase(phase);
  // Backward records gradients only while it recomputes a checkpointed forward pass.
  if (phase == Phase::kBackward && c10::GradMode::is_enabled()) {
    context.category = Category::kActivation;
  }
  return context;
}

void SetInOptimizer(bool inside) {
  GetThreadState().in_optimizer = inside;
  if (!InBackward()) GetSimulator().SetPhase(inside ? Phase::kOptimizer : Phase::kForward);
}

void NoticeEndOfBackward(Simulator& simulator) {
  if (simulator.phase() == Phase::kBackward && !InBackward()) simulator.SetPhase(Phase::kForward);
}

void AddIssue(const PortabilityIssue& issue) {
  GetSimulator().AddIssue(issue, CurrentSite().stack);
}

PlainDispatch::PlainDispatch()
    : keys_(c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset),
      torch_function_state_(at::impl::PythonTorchFunctionTLS::get_disabled_state()) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
}

PlainDispatch::~PlainDispatch() {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(
      static_cast<at::impl::TorchFunctionDisabledState>(torch_function_state_));
}

torch::Library& Kernels(const std::string& name_space, c10::DispatchKey key) {
  static auto* const libraries =
      new std::map<std::pair<std::string, c10::DispatchKey>, torch::Library>;
  return libraries
      ->try_emplace({name_space, key}, torch::Library::IMPL, name_space, key, __FILE__, __LINE__)
      .first->second;
}

}  // namespace dryrun::pytorch
