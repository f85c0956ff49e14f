#include "bindings/torch/values/contents.h"

#include <ATen/EmptyTensor.h>

namespace dryrun::pytorch {
namespace {

// Many mid-sized integer tensors, such as packed weights, must not fill the host.
constexpr int64_t kHostCopyBudget = 512 * kMiB;
constexpr int64_t kAlwaysKeptBytes = 256 * kKiB;
std::atomic<int64_t> host_copy_bytes = 0;

thread_local bool moving_objects = false;
thread_local std::optional<CapturedWrites> captured_writes;

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* copy = new HostCopy{std::vector<std::max_align_t>(bytes / sizeof(std::max_align_t) + 1)};
    host_copy_bytes += Size(*copy);
    return {copy->data.data(), copy, Release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  struct HostCopy {
    std::vector<std::max_align_t> data;
  };

  static int64_t Size(const HostCopy& copy) {
    return static_cast<int64_t>(copy.data.size() * sizeof(std::max_align_t));
  }
  static void Release(void* context) {
    const std::unique_ptr<HostCopy> copy(static_cast<HostCopy*>(context));
    host_copy_bytes -= Size(*copy);
  }
};

int64_t LargestKnown(c10::ScalarType dtype) {
  if (dtype == c10::kBool) return kLargestKnownMask;
  if (dtype == c10::kLong) return kLargestKnownIndices;
  // These also hold quantised weights. Storage is copied as bytes, so that limit covers the
  // floats'.
  if (dtype == c10::kInt || dtype == c10::kByte) return 16 * kLargestKnownFloats;
  return kLargestKnownFloats;
}

at::Tensor ViewOf(const c10::Storage& storage, c10::ScalarType dtype) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
                                                       c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_contiguous(
      {static_cast<int64_t>(storage.nbytes() / c10::elementSize(dtype))});
  return view;
}

// Zeroed.
c10::Storage NewHostCopy(const at::Tensor& tensor) {
  static auto* const allocator = new CountingAllocator;
  return {c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), allocator};
}

// Types such as packed fp4 have no arithmetic on the host.
bool HasHostKernels(c10::ScalarType dtype) {
  return dtype <= c10::kBFloat16 || c10::isFloat8Type(dtype) || dtype == c10::kUInt16 ||
         dtype == c10::kUInt32 || dtype == c10::kUInt64;
}

}  // namespace

ContentsLock::ContentsLock()
    : lock_([]() -> std::recursive_mutex& {
        static auto* const mutex = new std::recursive_mutex;
        return *mutex;
      }()) {}

Knowledge KnowledgeOf(const at::Tensor& tensor) {
  const Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr) {
    return OnCard(tensor) && tensor.numel() > 0 ? Knowledge::kAbsent : Knowledge::kExact;
  }
  return tensor.numel() == 0 ? Knowledge::kExact : buffer->contents.knowledge;
}

std::optional<c10::Scalar> UniformValue(const at::Tensor& tensor) {
  const Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr || !buffer->contents.uniform || tensor.is_conj() || tensor.is_neg()) {
    return std::nullopt;
  }
  const auto& [value, dtype] = *buffer->contents.uniform;
  if (dtype == tensor.scalar_type() || value.toComplexDouble() == 0.0) return value;
  return std::nullopt;
}

int64_t StorageElements(const at::Tensor& tensor) {
  return static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
}

bool CoversStorage(const at::Tensor& tensor) {
  const Buffer* buffer = BufferOf(tensor);
  const bool padded = buffer != nullptr && buffer->format && buffer->contents.blank;
  return (padded || tensor.numel() == StorageElements(tensor)) &&
         tensor.is_non_overlapping_and_dense();
}

void SetMovingObjects(bool moving) { moving_objects = moving; }

bool HoldsPickles(c10::ScalarType dtype) { return moving_objects && dtype == c10::kByte; }

bool IsSmall(const at::Tensor& tensor) {
  const Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr) return !OnCard(tensor) || tensor.numel() == 0;
  if (buffer->contents.host || HoldsPickles(tensor.scalar_type())) return true;
  const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
  return StorageElements(tensor) <= LargestKnown(tensor.scalar_type()) &&
         HasHostKernels(tensor.scalar_type()) &&
         (bytes <= kAlwaysKeptBytes || host_copy_bytes + bytes <= kHostCopyBudget);
}

at::Tensor Filler(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  if (!c10::isFloatingType(dtype) && !c10::isComplexType(dtype)) {
    return at::Tensor(at::detail::empty_cpu(sizes, dtype)).fill_(1);
  }
  const at::Tensor values = at::detail::empty_cpu(sizes, c10::kFloat);
  auto* data = static_cast<float*>(values.mutable_data_ptr());
  for (int64_t i = 0; i < values.numel(); ++i) data[i] = static_cast<float>(FillerValue(i));
  return values.to(dtype);
}

at::Tensor HostView(const at::Tensor& tensor) {
  if (!OnCard(tensor)) return tensor;
  Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  Contents& contents = buffer->contents;
  if (!contents.host) {
    contents.host = NewHostCopy(tensor);
    if (contents.uniform) {
      ViewOf(contents.host, contents.uniform->dtype).fill_(contents.uniform->value);
    } else {
      ViewOf(contents.host, tensor.scalar_type())
          .copy_(Filler({StorageElements(tensor)}, tensor.scalar_type()));
      contents.knowledge = Knowledge::kGuessed;
      contents.blank = false;
    }
  }
  at::Tensor view = ViewOf(contents.host, tensor.scalar_type());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void Store(const at::Tensor& tensor, const at::Tensor& values, Knowledge knowledge) {
  Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr || tensor.numel() == 0) return;
  Contents& contents = buffer->contents;
  if (!IsSmall(tensor)) {
    contents = {};
    return;
  }
  if (contents.blank || CoversStorage(tensor)) {
    contents = {.knowledge = knowledge,
                .host = contents.host ? contents.host : NewHostCopy(tensor)};
  }
  const at::Tensor view = HostView(tensor);
  if (!view.is_alias_of(values) || !view.is_set_to(values)) view.copy_(values);
  contents.uniform.reset();
  contents.knowledge = std::max(contents.knowledge, knowledge);
}

void StoreUniform(const at::Tensor& tensor, const c10::Scalar& value, Knowledge knowledge) {
  Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr || tensor.numel() == 0) return;
  // Through the dtype, which rounds the value or refuses it.
  const at::Tensor element =
      at::Tensor(at::detail::empty_cpu({}, tensor.scalar_type())).fill_(value);
  if (CoversStorage(tensor) && !tensor.is_conj() && !tensor.is_neg()) {
    buffer->contents = {.knowledge = knowledge, .uniform{{element.item(), tensor.scalar_type()}}};
  } else if (const auto before = UniformValue(tensor);
             before && before->toComplexDouble() == element.item().toComplexDouble()) {
    buffer->contents.knowledge = std::max(buffer->contents.knowledge, knowledge);
  } else {
    Store(tensor, element, knowledge);
  }
}

void Forget(const at::Tensor& tensor) {
  Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr || tensor.numel() == 0) return;
  Contents& contents = buffer->contents;
  if (contents.knowledge == Knowledge::kAbsent) {
    contents.blank = false;
    return;
  }
  const ContentsLock lock;
  // The rest of a small storage stays as it was.
  const bool keeps_rest =
      !CoversStorage(tensor) && IsSmall(tensor) && tensor.is_non_overlapping_and_dense();
  if (keeps_rest) {
    Store(tensor, Filler(tensor.sizes(), tensor.scalar_type()), Knowledge::kGuessed);
  } else {
    contents = {};
  }
}

void CapturedWrites::Begin() { captured_writes.emplace(); }

CapturedWrites CapturedWrites::End() {
  return std::exchange(captured_writes, std::nullopt).value_or(CapturedWrites());
}

CapturedWrites* CapturedWrites::Current() { return captured_writes ? &*captured_writes : nullptr; }

void CapturedWrites::Add(const at::Tensor& written) {
  Forget(written);
  storages_.push_back(written.storage().getWeakStorageImpl());
}

void CapturedWrites::ForgetAll() const {
  const ContentsLock lock;
  for (const auto& weak : storages_) {
    const c10::intrusive_ptr<c10::StorageImpl> storage = weak.lock();
    if (Buffer* buffer = storage ? BufferOf(storage->data_ptr()) : nullptr) buffer->contents = {};
  }
}

}  // namespace dryrun::pytorch
