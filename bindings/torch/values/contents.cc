#include "bindings/torch/values/contents.h"

#include <ATen/EmptyTensor.h>

#include <cmath>
#include <cstring>

#include "bindings/torch/values/capture.h"
#include "bindings/torch/values/compute_mode.h"

namespace dryrun::pytorch {
namespace {

// Many mid-sized integer tensors, such as packed weights, must not fill the host.
constexpr int64_t kHostCopyBudget = 512 * kMiB;
constexpr int64_t kAlwaysKeptBytes = 256 * kKiB;

thread_local bool moving_objects = false;

// Counts a host copy for as long as it lives. `owner` keeps its memory.
template <typename Owner>
c10::DataPtr Counted(void* data, Owner owner, size_t bytes) {
  using HostCopy = std::pair<Owner, Bytes>;
  HeldValueBytes() += static_cast<Bytes>(bytes);
  const auto release = [](void* context) {
    const std::unique_ptr<HostCopy> copy(static_cast<HostCopy*>(context));
    HeldValueBytes() -= copy->second;
  };
  return {data, new HostCopy(std::move(owner), bytes), release, c10::Device(c10::kCPU)};
}

// Gives zeros, and leaves the pages of a large copy untouched until they are used.
class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    // As for any host tensor: a kernel's rounding can depend on it.
    constexpr size_t kAlignment = 64;
    size_t room = bytes + kAlignment;
    std::unique_ptr<void, void (*)(void*)> memory(std::calloc(room, 1), std::free);
    TORCH_CHECK(memory != nullptr, "can't allocate ", bytes, " bytes on the host for values");
    void* data = memory.get();
    std::align(kAlignment, bytes, data, room);
    return Counted(data, std::move(memory), bytes);
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

c10::Allocator* HostCopyAllocator() {
  static auto* const allocator = new CountingAllocator;
  return allocator;
}

// The bytes of its storage from a tensor's first element to its last.
std::pair<Bytes, Bytes> ExtentOf(const at::Tensor& tensor) {
  return {tensor.storage_offset() * tensor.element_size(),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                           tensor.storage_offset())};
}

bool IsAwaited(const Buffer& buffer, const at::Tensor& tensor) {
  const ContentsLock lock;
  const std::pair<Bytes, Bytes> own = ExtentOf(tensor);
  return std::ranges::any_of(buffer.awaited, [&own](const std::pair<Bytes, Bytes>& other) {
    return other.first < own.second && own.first < other.second;
  });
}

// A replay repeats only the operators, and not what else is written during their capture.
void NoteWriteOutsideOperators() {
  if (Capture* capture = Capture::Current()) capture->GiveUpValues();
}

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
  return {c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), HostCopyAllocator()};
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
  if (tensor.numel() == 0) return Knowledge::kExact;
  const bool awaited = !buffer->awaited.empty() && IsAwaited(*buffer, tensor);
  return std::max(buffer->contents.knowledge, awaited ? Knowledge::kGuessed : Knowledge::kExact);
}

std::optional<c10::Scalar> UniformValue(const at::Tensor& tensor) {
  const Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr || !buffer->contents.uniform || tensor.is_conj() || tensor.is_neg()) {
    return std::nullopt;
  }
  const auto& [value, dtype] = *buffer->contents.uniform;
  const c10::complex<double> number = value.toComplexDouble();
  const bool bits_are_zero =
      number == 0.0 && !std::signbit(number.real()) && !std::signbit(number.imag());
  if (dtype == tensor.scalar_type() || bits_are_zero) return value;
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
  if (!HasHostKernels(tensor.scalar_type())) return false;
  return (StorageElements(tensor) <= LargestKnown(tensor.scalar_type()) &&
          (bytes <= kAlwaysKeptBytes || HeldValueBytes() + bytes <= kHostCopyBudget)) ||
         HasRoomForValues(bytes);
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
      if (!contents.blank) {
        ViewOf(contents.host, contents.uniform->dtype).fill_(contents.uniform->value);
      }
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
  NoteWriteOutsideOperators();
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
  const auto as_element = [&tensor](const c10::Scalar& number) -> at::Tensor {
    return at::Tensor(at::detail::empty_cpu({}, tensor.scalar_type())).fill_(number);
  };
  const at::Tensor element = as_element(value);
  if (CoversStorage(tensor) && !tensor.is_conj() && !tensor.is_neg() && !buffer->keeps_host_copy) {
    buffer->contents = {.knowledge = knowledge, .uniform{{element.item(), tensor.scalar_type()}}};
  } else if (const auto before = UniformValue(tensor);
             before && std::memcmp(as_element(*before).const_data_ptr(), element.const_data_ptr(),
                                   element.nbytes()) == 0) {
    buffer->contents.blank = false;
    buffer->contents.knowledge = std::max(buffer->contents.knowledge, knowledge);
  } else {
    Store(tensor, element, knowledge);
  }
}

void Forget(const at::Tensor& tensor) {
  Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr || tensor.numel() == 0) return;
  NoteWriteOutsideOperators();
  Contents& contents = buffer->contents;
  if (contents.knowledge == Knowledge::kAbsent) {
    contents.blank = false;
    contents.density.reset();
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

void TakeValues(const at::Tensor& tensor, const at::Tensor& values) {
  const size_t bytes = tensor.storage().nbytes();
  const bool is_spare = values.use_count() == 1 && values.storage().use_count() == 1 &&
                        values.storage().nbytes() == bytes && values.storage_offset() == 0 &&
                        values.dtype() == tensor.dtype() && !values.is_conj() && !values.is_neg();
  const bool is_laid_out_alike =
      values.strides() == tensor.strides() || (values.is_contiguous() && tensor.is_contiguous());
  if (!is_spare || !is_laid_out_alike) return Store(tensor, values, Knowledge::kExact);
  c10::DataPtr data = Counted(values.mutable_data_ptr(), values.storage(), bytes);
  BufferOf(tensor)->contents = {.knowledge = Knowledge::kExact,
                                .host = c10::Storage(c10::Storage::use_byte_size_t(), bytes,
                                                     std::move(data), HostCopyAllocator())};
}

void BeginAwaiting(const at::Tensor& tensor) {
  Buffer* buffer = BufferOf(tensor);
  // Forgetting part of a storage would make a guess of all of it, for good.
  if (buffer == nullptr || !Computing()) return Forget(tensor);
  const ContentsLock lock;
  buffer->awaited.push_back(ExtentOf(tensor));
}

void EndAwaiting(const at::Tensor& tensor) {
  Buffer* buffer = BufferOf(tensor);
  if (buffer != nullptr && !buffer->awaited.empty()) std::erase(buffer->awaited, ExtentOf(tensor));
}

}  // namespace dryrun::pytorch
