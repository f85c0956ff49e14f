// Operators that make, resize or re-view storage, and launch nothing.
#include <ATen/EmptyTensor.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_efficientzerotensor_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "bindings/torch/install.h"
#include "bindings/torch/operators/operation.h"
#include "bindings/torch/values/compute_mode.h"

namespace dryrun::pytorch {
namespace {

c10::Device CheckedDevice(c10::ScalarType dtype, std::optional<c10::Device> device,
                          std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK(!c10::isComplexType(dtype) || !GetSimulator().jit_compile(),
              "Current settings do not support Complex dtype. Please try again with "
              "jit_compile=False.");
  return {GetBackend().type, Resolve(device ? device->index() : c10::DeviceIndex{-1})};
}

at::Tensor Filled(at::Tensor tensor) {
  if (FillsNewMemory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor Empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> memory_format) {
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  const c10::DeviceGuard guard(CheckedDevice(type, device, pin_memory));
  if (memory_format > c10::MemoryFormat::Preserve) CheckMemoryFormat("empty", *memory_format);
  return Filled(at::detail::empty_generic(
      sizes, DeviceAllocator(), c10::DispatchKeySet(GetBackend().key), type, memory_format));
}

at::Tensor EmptyStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                        std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  const c10::DeviceGuard guard(CheckedDevice(type, device, pin_memory));
  return Filled(at::detail::empty_strided_generic(sizes, strides, DeviceAllocator(),
                                                  c10::DispatchKeySet(GetBackend().key), type));
}

// A ZeroTensor has no storage at all.
at::Tensor EfficientZeros(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                          std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                          std::optional<bool> pin_memory) {
  const c10::Device resolved = CheckedDevice(c10::kFloat, device, pin_memory);
  const at::Tensor shape = at::native::_efficientzerotensor(sizes, dtype, layout, c10::kCPU, false);
  auto zeros = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), shape.storage().nbytes(), {nullptr, resolved}),
      c10::DispatchKeySet({GetBackend().key, c10::DispatchKey::ZeroTensor}), shape.dtype());
  zeros.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return zeros;
}

void GrowToFit(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) ResizeStorage(tensor.storage(), needed);
}

const at::Tensor& Resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> memory_format) {
  at::detail::check_size_nonnegative(sizes);
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  if (self.sizes() != sizes) tensor.set_sizes_contiguous(sizes);
  if (memory_format) tensor.empty_tensor_restride(*memory_format);
  const auto bytes_before = static_cast<int64_t>(self.storage().nbytes());
  GrowToFit(self);
  if (FillsNewMemory()) at::native::fill_resize_deterministic_(self, bytes_before);
  return self;
}

at::Tensor& SetToView(at::Tensor& self, c10::Storage storage, int64_t offset,
                      c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(),
              "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\".");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  tensor.set_storage_keep_dtype(std::move(storage));
  tensor.set_storage_offset(offset);
  if (strides.empty()) {
    tensor.set_sizes_contiguous(sizes);
  } else {
    tensor.set_sizes_and_strides(sizes, strides);
  }
  GrowToFit(self);
  return self;
}

at::Tensor& SetToStorage(at::Tensor& self, c10::Storage storage) {
  const auto elements = static_cast<int64_t>(storage.nbytes() / self.itemsize());
  return SetToView(self, std::move(storage), 0, {elements}, {});
}

at::Tensor& SetToTensor(at::Tensor& self, const at::Tensor& source) {
  if (self.is_same(source)) return self;
  return SetToView(self, source.storage(), source.storage_offset(), source.sizes(),
                   source.strides());
}

at::Tensor& SetToNothing(at::Tensor& self) {
  return SetToTensor(self, Empty({0}, self.scalar_type(), {}, self.device(), {}, {}));
}

void RecordTensorStream(at::Tensor& self, c10::Stream stream) {
  RecordStream(self.storage().data_ptr(), StreamId{stream.id()});
}

}  // namespace

void InstallStorageOperators() {
  torch::Library& aten = Kernels("aten", GetBackend().key);
  aten.impl("empty.memory_format", TORCH_FN(Empty));
  aten.impl("empty_strided", TORCH_FN(EmptyStrided));
  aten.impl("_efficientzerotensor", TORCH_FN(EfficientZeros));
  aten.impl("resize_", TORCH_FN(Resize));
  aten.impl("set_", TORCH_FN(SetToNothing));
  aten.impl("set_.source_Storage", TORCH_FN(SetToStorage));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(SetToView));
  aten.impl("set_.source_Tensor", TORCH_FN(SetToTensor));
  aten.impl("record_stream", TORCH_FN(RecordTensorStream));
  aten.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("unfold", TORCH_FN(at::native::unfold));
  aten.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  aten.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

}  // namespace dryrun::pytorch
