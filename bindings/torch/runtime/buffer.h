// What stands behind a virtual tensor's storage: an allocation, and what is known of its contents.
#pragma once

#include <optional>
#include <vector>

#include "bindings/torch/runtime/backend.h"
#include "tensor/values.h"

namespace dryrun::pytorch {

struct Contents {
  // Every element has this value, so nothing need be stored, however large the tensor.
  struct Uniform {
    c10::Scalar value;
    c10::ScalarType dtype;
  };

  // Of the whole storage. Unless absent, either `host` or `uniform` is set.
  Knowledge knowledge = Knowledge::kAbsent;
  // Nothing has been written yet, so a partial write leaves nothing unknown that matters. While
  // values are being computed, such a storage is exact, and all zeros.
  bool blank = false;
  c10::Storage host;
  std::optional<Uniform> uniform;
  // Of an absent mask, such as a router's: the share of its elements that are set, evenly.
  std::optional<double> density;
};

struct Buffer {
  std::shared_ptr<Simulator> simulator;
  Allocation* allocation = nullptr;
  // Set by a cast, or by a kernel that prefers an internal format.
  std::optional<Format> format;
  Contents contents{.blank = true};
  // A captured graph computes on `contents.host` itself.
  bool keeps_host_copy = false;
  // The ranges of bytes that collectives have yet to deliver.
  std::vector<std::pair<Bytes, Bytes>> awaited;
  // The last session, other than its own, that was told of its use there.
  uint64_t named_in_session = 0;
};

// Null for a host tensor and for empty storage.
Buffer* BufferOf(const c10::DataPtr& data);
Buffer* BufferOf(const at::Tensor& tensor);

c10::Allocator* DeviceAllocator();
c10::DataPtr AllocateData(Bytes bytes, const Context& context);
void RecordStream(const c10::DataPtr& data, StreamId stream);

// A tensor's geometry, apart from any storage.
struct Layout {
  c10::SmallVector<int64_t, 5> sizes;
  c10::SmallVector<int64_t, 5> strides;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  Bytes storage_bytes = 0;
  std::optional<Format> format;

  // Keeps the strides of a dense tensor, and makes any other contiguous.
  static Layout Like(const at::Tensor& tensor);
  // Pads the storage for `new_format`.
  void SetFormat(Format new_format);
};

at::Tensor NewTensor(const Layout& layout, const Context& context);

// Ascend makes dropout masks on a second stream, which therefore has segments of its own.
at::Tensor NewSideStreamTensor(const Layout& layout, const Context& context);

// Moves a storage to a new allocation of `bytes`, keeping what is known of its contents.
void ResizeStorage(const c10::Storage& storage, size_t bytes);

Format FormatOf(const at::Tensor& tensor);

}  // namespace dryrun::pytorch
