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
// Whether the tensor's storage has a host copy, or is small enough to get one. While values are
// being computed, all that fit in their limit are.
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
// Stores exact values in a new tensor, with no copy if nobody else has them.
void TakeValues(const at::Tensor& tensor, const at::Tensor& values);

// Between these, a collective has yet to deliver the tensor's values, so reading them is a guess.
void BeginAwaiting(const at::Tensor& tensor);
void EndAwaiting(const at::Tensor& tensor);

}  // namespace dryrun::pytorch
