// What PyTorch keeps per thread for a device, and the way from there to the current Simulator.
#pragma once

#include <memory>

#include "bindings/torch/prelude.h"

namespace dryrun::pytorch {

// Which of PyTorch's device types the virtual card stands behind. Set once, before anything else.
struct Backend {
  c10::DeviceType type = c10::DeviceType::PrivateUse1;
  c10::DispatchKey key = c10::DispatchKey::PrivateUse1;
  c10::DispatchKey autograd_key = c10::DispatchKey::AutogradPrivateUse1;

  bool is_cuda() const { return type == c10::DeviceType::CUDA; }
};

void ChooseBackend(bool cuda);
const Backend& GetBackend();

inline bool OnCard(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == GetBackend().type;
}

// Throws the exception that PyTorch uses for such a failure.
void Check(const absl::Status& status);

// Null outside a dry run.
const std::shared_ptr<Simulator>& SimulatorIfAny();
// Throws outside a dry run.
Simulator& GetSimulator();

// How many cards the program is told of, and how many it may name. A script written for a larger
// host can then use "npu:3" without libraries spreading it over cards it never asked for.
void SetDeviceCounts(int visible, int addressable);
int VisibleDevices();

// Forgets the device, streams and phase that an earlier run left this thread with.
void ResetThread();

// Whether this process was forked from one that had used the card in this run.
bool IsInBadFork();

// Checks an index, and turns -1 into the current device's.
c10::DeviceIndex Resolve(c10::DeviceIndex index);
void SetCurrentDevice(c10::DeviceIndex index);
StreamId& CurrentStream(c10::DeviceIndex index);

// Runs `visit` with sole access to a card.
void WithDevice(c10::DeviceIndex index, absl::FunctionRef<void(Device&)> visit);
// Blocks the host until the card's current stream is idle, which a graph capture forbids.
void WaitForStream(c10::DeviceIndex index, StreamId stream);

// Also tells the Simulator which phase of a training step the caller is in.
Context CurrentContext(c10::DeviceIndex index);
void SetInOptimizer(bool inside);
// Frees have no Context, but can be the first sign that a backward pass is over.
void NoticeEndOfBackward(Simulator& simulator);

void AddIssue(const PortabilityIssue& issue);

// For operators that we call for our own ends: autograd, autocast and Python modes stay out of
// them.
class PlainDispatch {
 public:
  PlainDispatch();
  PlainDispatch(const PlainDispatch&) = delete;
  PlainDispatch& operator=(const PlainDispatch&) = delete;
  ~PlainDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  int torch_function_state_;
};

// Registers kernels for one dispatch key, for the life of the process.
torch::Library& Kernels(const std::string& name_space, c10::DispatchKey key);

}  // namespace dryrun::pytorch
