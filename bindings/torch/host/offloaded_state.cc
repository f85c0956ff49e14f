#include "bindings/torch/host/offloaded_state.h"

#include <ATen/EmptyTensor.h>

#include "absl/strings/match.h"
#include "bindings/torch/host/lazy_pages.h"
#include "bindings/torch/host/model_weights.h"
#include "bindings/torch/operators/operator.h"
#include "bindings/torch/values/contents.h"
#include "simulator/session.h"

namespace dryrun::pytorch {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

std::atomic<bool> offloading = false;
// Tensors may outlive their run, and must not count in the next one.
std::shared_ptr<std::atomic<Bytes>> offloaded_bytes;

HostRegion* RegionOf(const at::Tensor& tensor) {
  const bool plain = tensor.defined() && tensor.is_cpu() && tensor.has_storage() &&
                     !tensor.key_set().has(DispatchKey::Python);
  return plain && tensor.is_floating_point() ? HostRegion::Behind(tensor.storage()) : nullptr;
}

bool IsOffloaded(const at::Tensor& tensor) {
  const HostRegion* region = RegionOf(tensor);
  return region != nullptr && region->offloaded != nullptr;
}

// Where the values of a tensor that was never computed end up.
void ReceiveAbsent(const at::Tensor& tensor) {
  if (RegionOf(tensor) != nullptr) {
    Offload(tensor);
  } else {
    tensor.copy_(Filler(tensor.sizes(), tensor.scalar_type()));
  }
}

bool Copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (!to.is_floating_point() || !from.is_floating_point() || to.is_meta()) return false;
  const bool leaves_card = OnCard(from) && to.is_cpu() && from.numel() > kLargestGuessedFloats &&
                           IsFromShardingLibrary(CurrentSite().stack);
  if (!leaves_card && !IsOffloaded(to) && !IsOffloaded(from)) return false;
  const at::Tensor& on_card = OnCard(to) ? to : from;
  if (OnCard(on_card) && !non_blocking) {
    WaitForStream(on_card.device().index(), CurrentStream(on_card.device().index()));
  }
  const PlainDispatch plain;
  OnCard(to) ? Forget(to) : ReceiveAbsent(to);
  return true;
}

// The written arguments become offloaded, and are the results.
bool Update(const c10::FunctionSchema& schema, Stack& stack) {
  const size_t count = schema.arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, count);
  Stack written;
  bool all_large = true;
  for (size_t i = 0; i < count; ++i) {
    if (!schema.is_mutable({c10::SchemaArgType::input, i})) continue;
    written.push_back(arguments[i]);
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      all_large = all_large && (RegionOf(tensor) != nullptr || arguments[i].isList());
    });
  }
  if (!all_large || !(schema.returns().empty() || schema.returns().size() == written.size())) {
    return false;
  }
  for (const c10::IValue& value : written) ForEachTensor(value, Offload);
  torch::jit::drop(stack, count);
  if (!schema.returns().empty()) stack.insert(stack.end(), written.begin(), written.end());
  return true;
}

// Masks and indices are really computed, from the filler, which describes a healthy run.
bool Derive(const c10::OperatorHandle& handle, Stack& stack) {
  if (!handle.hasComputedKernelForDispatchKey(DispatchKey::Meta)) return false;
  const size_t count = handle.schema().arguments().size();
  Stack shapes;
  bool all_on_host = true;
  for (const c10::IValue& argument : torch::jit::last(stack, count)) {
    if (argument.isDevice() && !argument.toDevice().is_cpu()) return false;
    shapes.push_back(MapTensors(argument, [&](const at::Tensor& tensor) -> at::Tensor {
      all_on_host = all_on_host && tensor.is_cpu();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    }));
  }
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  if (!all_on_host || !std::ranges::all_of(handle.schema().returns(), is_tensor)) return false;
  const PlainDispatch plain;
  try {
    handle.callBoxed(shapes);
  } catch (const std::exception&) {
    // Its shapes depend on values, or the call is wrong. The real kernel deals with both.
    return false;
  }
  const auto is_float = [](const c10::IValue& shape) {
    return shape.toTensor().defined() && shape.toTensor().is_floating_point();
  };
  if (!std::ranges::all_of(shapes, is_float)) return false;
  torch::jit::drop(stack, count);
  for (const c10::IValue& result : shapes) {
    const at::Tensor& shape = result.toTensor();
    stack.emplace_back(at::Tensor(
        at::detail::empty_strided_cpu(shape.sizes(), shape.strides(), shape.scalar_type())));
    ReceiveAbsent(stack.back().toTensor());
  }
  return true;
}

void CheckFirst(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() != DispatchKey::CPU || !RunOffloaded(handle, *stack)) {
    handle.redispatchBoxed(keys, stack);
  }
}

// Composite operators end in these, and views need no kernel.
bool TouchesHostData(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  return handle.hasKernelForDispatchKey(DispatchKey::CPU) &&
         !handle.hasKernelForDispatchKey(DispatchKey::BackendSelect) &&
         !handle.hasTag(at::Tag::inplace_view) && std::ranges::none_of(schema.returns(), is_view);
}

void InstallChecks() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    // Optimizers make their state with zeros_like.
    if (name.getNamespace() == "aten" && handle &&
        (TouchesHostData(*handle) || c10::toString(name) == "aten::empty_like")) {
      Kernels("aten", DispatchKey::BackendSelect)
          .impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<CheckFirst>());
    }
  }
}

}  // namespace

bool IsFromShardingLibrary(StackId stack) {
  for (const Frame& frame : FramesOf(stack)) {
    if (absl::StrContains(frame.file, "/torch/distributed/fsdp/")) return true;
    if (frame.origin != Frame::Origin::kFramework) {
      return frame.origin == Frame::Origin::kLibrary &&
             absl::StrContains(frame.file, "/deepspeed/");
    }
  }
  return false;
}

void StartOffloading() {
  static std::once_flag installed;
  std::call_once(installed, InstallChecks);
  if (offloading) return;
  offloaded_bytes = std::make_shared<std::atomic<Bytes>>(0);
  offloading = true;
}

void StopOffloading() { offloading = false; }

void Offload(const at::Tensor& tensor) {
  HostRegion* region = offloading ? RegionOf(tensor) : nullptr;
  if (region == nullptr || region->offloaded != nullptr) return;
  const auto bytes = static_cast<Bytes>(region->bytes);
  {
    const PlainDispatch plain;
    FillLazily(tensor.as_strided({StorageElements(tensor)}, {1}, 0), std::nullopt);
  }
  region->offloaded = {region, [total = offloaded_bytes, bytes](void*) { *total -= bytes; }};
  const Bytes now = *offloaded_bytes += bytes;
  WithDevice(-1, [now](Device& device) { device.traffic().NoteOffloaded(now); });
  GetSimulator().AddNote(
      "State moved to the host was counted and not stored, so what is computed from it there, such "
      "as a gradient norm, is a guess. Tensors below 1 MiB are not counted.");
}

bool RunOffloaded(const c10::OperatorHandle& handle, Stack& stack) {
  if (!offloading || SimulatorIfAny() == nullptr) return false;
  const c10::FunctionSchema& schema = handle.schema();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, schema.arguments().size());
  bool involved = false;
  bool plain = true;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      involved = involved || IsOffloaded(tensor);
      plain = plain && !tensor.key_set().has(DispatchKey::Python);
    });
  }
  if (!plain) return false;
  if (schema.name() == "aten::copy_") {
    if (!Copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool()))
      return false;
    torch::jit::drop(stack, 2);
    return true;
  }
  return involved && (schema.is_mutable() ? Update(schema, stack) : Derive(handle, stack));
}

}  // namespace dryrun::pytorch
