#include "bindings/torch/values/capture.h"

#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"
#include "simulator/analysis/analysis.h"

namespace dryrun::pytorch {
namespace {

thread_local std::optional<Capture> current_capture;

}  // namespace

void Capture::Begin() { current_capture.emplace().computable_ = Computing(); }

Capture Capture::End() { return std::exchange(current_capture, std::nullopt).value_or(Capture()); }

Capture* Capture::Current() { return current_capture ? &*current_capture : nullptr; }

void Capture::Add(const Call& call, std::shared_ptr<const Kernel> kernel, Seconds duration) {
  TakeTransfers();
  if (timed_) kernels_.emplace_back(std::move(kernel), duration);
  computable_ = computable_ && CanCompute(call);
  for (const at::Tensor& output : call.outputs) {
    written_.push_back(output.storage().getWeakStorageImpl());
    computable_ ? Pin(output) : Forget(output);
  }
  if (!computable_) return;
  for (const Operand& operand : call.operands) Pin(*operand.tensor);
  calls_.emplace_back(call);
}

void Capture::TakeTransfers() {
  WithDevice(-1, [this](Device& device) {
    for (Kernel& transfer : device.TakeCapturedTransfers()) {
      const Seconds duration = transfer.duration;
      kernels_.emplace_back(std::make_shared<const Kernel>(std::move(transfer)), duration);
    }
  });
}

void Capture::Pin(const at::Tensor& tensor) {
  Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr) return;
  const ContentsLock lock;
  HostView(tensor);
  buffer->keeps_host_copy = true;
  buffer->contents.blank = false;
  buffer->contents.uniform.reset();
  pinned_.emplace_back(tensor.storage().getWeakStorageImpl(), buffer->contents.host);
}

bool Capture::ComputeAgain() const {
  for (const auto& [weak, host] : pinned_) {
    const c10::intrusive_ptr<c10::StorageImpl> storage = weak.lock();
    const Buffer* buffer = storage ? BufferOf(storage->data_ptr()) : nullptr;
    if (buffer != nullptr && (buffer->contents.knowledge != Knowledge::kExact ||
                              !buffer->contents.host.is_alias_of(host))) {
      return false;
    }
  }
  return std::ranges::all_of(calls_, &HostCall::Run);
}

void Capture::Replay() {
  const Context context = CurrentContext(Resolve(-1));
  WithDevice(-1, [&](Device& device) {
    // The host launches the whole graph at once.
    device.timeline().Launch(context.stream, 0);
    for (const auto& [kernel, duration] : kernels_) {
      device.timeline().Append(context.stream, duration);
      device.analysis().OnLaunch(*kernel, context, duration);
    }
  });
  // One graph's replay is no part of another that is being captured.
  if (Capture* outer = Current()) outer->GiveUpValues();
  if (computable_ && ComputeAgain()) return;
  if (Computing()) {
    ReportUncomputed("uncomputed", "a graph's replay cannot be computed",
                     "It reads or makes a guess, is updated, or holds a collective or a transfer.");
  }
  const ContentsLock lock;
  for (const WeakStorage& weak : written_) {
    const c10::intrusive_ptr<c10::StorageImpl> storage = weak.lock();
    if (Buffer* buffer = storage ? BufferOf(storage->data_ptr()) : nullptr) buffer->contents = {};
  }
}

}  // namespace dryrun::pytorch
