// PyTorch's device allocator, over the Simulator.
#include "bindings/torch/runtime/buffer.h"

#include <ATen/EmptyTensor.h>

#include "bindings/torch/compat.h"
#include "bindings/torch/install.h"
#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"

namespace dryrun::pytorch {
namespace {

void DeleteBuffer(void* context) {
  const std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(context));
  NoticeEndOfBackward(*buffer->simulator);
  buffer->simulator->Free(buffer->allocation);
}

template <typename TorchStat>
void Copy(const Stat& from, TorchStat& to) {
  to.current = from.current;
  to.peak = from.peak;
  to.allocated = from.allocated;
  to.freed = from.freed;
}

template <typename TorchStats>
void Copy(const PooledStat& from, TorchStats& to) {
  Copy(from.all, to[0]);
  Copy(from.small_pool, to[1]);
  Copy(from.large_pool, to[2]);
}

class VirtualAllocator final : public compat::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return AllocateData(static_cast<Bytes>(bytes), CurrentContext(Resolve(-1)));
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*count*/) const override {}

  bool initialized() override { return SimulatorIfAny() != nullptr; }

  void emptyCache(compat::PoolId /*pool*/) override {
    WithDevice(-1, [](Device& device) { device.allocator().EmptyCache(); });
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    RecordStream(data, StreamId{stream.id()});
  }

  compat::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    AllocatorStats from;
    WithDevice(index, [&from](Device& device) { from = device.allocator().stats(); });
    compat::DeviceStats to;
    Copy(from.allocation, to.allocation);
    Copy(from.segment, to.segment);
    Copy(from.active, to.active);
    Copy(from.inactive_split, to.inactive_split);
    Copy(from.allocated_bytes, to.allocated_bytes);
    Copy(from.reserved_bytes, to.reserved_bytes);
    Copy(from.active_bytes, to.active_bytes);
    Copy(from.inactive_split_bytes, to.inactive_split_bytes);
    Copy(from.requested_bytes, to.requested_bytes);
    Copy(from.oversize_allocations, to.oversize_allocations);
    Copy(from.oversize_segments, to.oversize_segments);
    to.num_alloc_retries = from.num_alloc_retries;
    to.num_ooms = from.num_ooms;
    compat::SetOomRejections(to, from.num_oom_rejections);
    to.num_sync_all_streams = from.num_sync_all_streams;
    to.num_device_alloc = from.num_device_alloc;
    to.num_device_free = from.num_device_free;
    to.max_split_size = from.max_split_size;
    return to;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    WithDevice(index, [](Device& device) { device.allocator().stats().ResetAccumulated(); });
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    WithDevice(index, [](Device& device) { device.allocator().stats().ResetPeaks(); });
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    std::pair<size_t, size_t> info;
    WithDevice(index, [&info](Device& device) {
      info = {device.driver().available(), device.driver().capacity()};
    });
    return info;
  }
};

}  // namespace

Buffer* BufferOf(const c10::DataPtr& data) { return data.cast_context<Buffer>(DeleteBuffer); }

Buffer* BufferOf(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage ? BufferOf(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks())
                 : nullptr;
}

c10::Allocator* DeviceAllocator() {
  static auto* const allocator = new VirtualAllocator;
  return allocator;
}

c10::DataPtr AllocateData(Bytes bytes, const Context& context) {
  const c10::Device device(GetBackend().type, static_cast<c10::DeviceIndex>(context.device));
  if (bytes == 0) return {nullptr, device};
  const absl::StatusOr<Allocation*> allocation = GetSimulator().Allocate(bytes, context);
  Check(allocation.status());
  auto* buffer = new Buffer{SimulatorIfAny(), *allocation};
  if (Computing()) {
    buffer->contents = {.knowledge = Knowledge::kExact, .blank = true, .uniform{{0, c10::kByte}}};
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is never dereferenced.
  return {reinterpret_cast<void*>((*allocation)->address), buffer, DeleteBuffer, device};
}

void RecordStream(const c10::DataPtr& data, StreamId stream) {
  const Buffer* buffer = BufferOf(data);
  if (buffer == nullptr) return;
  Check(buffer->simulator->WithDevice(buffer->allocation->device, [&](Device& device) {
    device.allocator().RecordStream(buffer->allocation->block, stream);
    return absl::OkStatus();
  }));
}

Layout Layout::Like(const at::Tensor& tensor) {
  Layout layout{.sizes{tensor.sizes().begin(), tensor.sizes().end()},
                .strides{tensor.strides().begin(), tensor.strides().end()},
                .dtype = tensor.scalar_type(),
                .storage_bytes = tensor.numel() * tensor.element_size()};
  if (!tensor.is_non_overlapping_and_dense()) {
    int64_t stride = 1;
    for (int64_t d = tensor.dim() - 1; d >= 0; stride *= layout.sizes[d--])
      layout.strides[d] = stride;
  }
  return layout;
}

void Layout::SetFormat(Format new_format) {
  const auto element_bytes = static_cast<int>(c10::elementSize(dtype));
  const absl::StatusOr<Shape> padded = StorageShape(new_format, sizes, element_bytes);
  TORCH_CHECK(padded.ok(), std::string(padded.status().message()));
  storage_bytes = ElementCount(*padded) * element_bytes;
  format = new_format;
}

at::Tensor NewTensor(const Layout& layout, const Context& context) {
  c10::DataPtr data = AllocateData(layout.storage_bytes, context);
  if (Buffer* buffer = BufferOf(data)) buffer->format = layout.format;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), layout.storage_bytes, std::move(data),
                   DeviceAllocator(), /*resizable=*/true),
      c10::DispatchKeySet(GetBackend().key), c10::scalarTypeToTypeMeta(layout.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(layout.sizes),
                                                      c10::IntArrayRef(layout.strides));
  return tensor;
}

at::Tensor NewSideStreamTensor(const Layout& layout, const Context& context) {
  constexpr StreamId kSideStream{1000};
  Context side = context;
  side.stream = kSideStream;
  at::Tensor tensor = NewTensor(layout, side);
  RecordStream(tensor.storage().data_ptr(), context.stream);
  return tensor;
}

void ResizeStorage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr data =
      AllocateData(static_cast<Bytes>(bytes), CurrentContext(Resolve(storage.device().index())));
  const Buffer* before = BufferOf(storage.data_ptr());
  if (Buffer* after = BufferOf(data); after != nullptr && before != nullptr) {
    const Contents& known = before->contents;
    if (!known.host) {
      after->contents = known;
    } else if (bytes <= kLargestKnownIndices || HoldsPickles(c10::kByte) ||
               HasRoomForValues(static_cast<Bytes>(bytes))) {
      c10::Storage host(c10::Storage::use_byte_size_t(), bytes, known.host.allocator());
      std::memcpy(host.mutable_data(), known.host.data(), std::min(bytes, known.host.nbytes()));
      after->contents = {.knowledge = known.knowledge, .host = std::move(host)};
    } else {
      after->contents = {};
    }
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

Format FormatOf(const at::Tensor& tensor) {
  const Buffer* buffer = BufferOf(tensor);
  return buffer != nullptr && buffer->format ? *buffer->format : BaseFormat(tensor.dim());
}

void InstallAllocator() { c10::SetAllocator(GetBackend().type, DeviceAllocator(), /*priority=*/1); }

}  // namespace dryrun::pytorch
