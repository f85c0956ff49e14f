// Reading and writing what is known of a virtual tensor's values. See tensor/values.h for the
// rules. Callers hold a ContentsLock whenever they touch host copies.
#pragma once

#include <mutex>

#include "bindings/torch/runtime/buffer.h"

namespace dryrun::pytorch {

class ContentsLock {
 public:
  ContentsLock();

 private:
  std::scoped_lock<std::recursive_mutex> lock_;
  PlainDispatch plain_;
};

// Host tensors, and tensors with no elements, are exact.
Knowledge KnowledgeOf(const at::Tensor& tensor);
// The value of every element, if that is known to be one value.
std::optional<c10::Scalar> UniformValue(const at::Tensor& tensor);

int64_t StorageElements(const at::Tensor& tensor);
bool CoversStorage(const at::Tensor& tensor);
// Whether the tensor's storage has a host copy, or is small enough to get one.
bool IsSmall(const at::Tensor& tensor);
// While on, this thread's byte tensors hold pickles, and count as small however large they are.
void SetMovingObjects(bool moving);
bool HoldsPickles(c10::ScalarType dtype);

// The host copy of a small tensor, which writes go through to. Absent contents become filler here,
// once, so that later reads and results agree. A host tensor is its own copy.
at::Tensor HostView(const at::Tensor& tensor);

// A host tensor of plausible values, without changing anything.
at::Tensor Filler(c10::IntArrayRef sizes, c10::ScalarType dtype);

// These record a write to `tensor`, which may be part of its storage.
void Store(const at::Tensor& tensor, const at::Tensor& values, Knowledge knowledge);
void StoreUniform(const at::Tensor& tensor, const c10::Scalar& value, Knowledge knowledge);
void Forget(const at::Tensor& tensor);

// A captured kernel does not run, and each replay runs it on other inputs. So nothing stays known
// of the tensors that it writes, however exact they were.
class CapturedWrites {
 public:
  // Collects this thread's writes from Begin to End.
  static void Begin();
  static CapturedWrites End();
  // Null outside a capture.
  static CapturedWrites* Current();

  void Add(const at::Tensor& written);
  void ForgetAll() const;

 private:
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
};

}  // namespace dryrun::pytorch
