// Tensors that look at another's storage in a different way.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tensor/tensor.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

int64_t Wrap(absl::string_view operation, int64_t index, int64_t size) {
  if (index < -size || index >= size) {
    throw StatusError(absl::OutOfRangeError(
        absl::StrCat(operation, ": expected one of ", size, " positions, but got ", index)));
  }
  return index < 0 ? index + size : index;
}

[[noreturn]] void ThrowMismatch(absl::string_view operation, const Shape& from, const Shape& to) {
  throw StatusError(absl::InvalidArgumentError(absl::StrCat(operation, ": cannot view [",
                                                            absl::StrJoin(from, ", "), "] as [",
                                                            absl::StrJoin(to, ", "), "]")));
}

bool HasNegativeSize(const Shape& shape) {
  return std::ranges::any_of(shape, [](int64_t size) { return size < 0; });
}

}  // namespace

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int64_t d = rank() - 1; d >= 0; expected *= shape_[d--]) {
    if (shape_[d] != 1 && strides_[d] != expected) return false;
  }
  return true;
}

Tensor Tensor::operator[](int64_t index) const {
  index = Wrap("operator[]", index, rank() == 0 ? 0 : shape_[0]);
  Tensor view = *this;
  view.offset_ += index * strides_[0];
  view.shape_.erase(view.shape_.begin());
  view.strides_.erase(view.strides_.begin());
  return view;
}

Tensor Tensor::Slice(int64_t dimension, int64_t begin, int64_t end) const {
  dimension = Wrap("Slice", dimension, rank());
  if (begin < 0 || end < begin || end > shape_[dimension]) {
    throw StatusError(absl::OutOfRangeError(absl::StrCat(
        "Slice: expected a range within ", shape_[dimension], ", but got ", begin, " to ", end)));
  }
  Tensor view = *this;
  view.offset_ += begin * strides_[dimension];
  view.shape_[dimension] = end - begin;
  return view;
}

Tensor Tensor::Transpose(int64_t first, int64_t second) const {
  first = Wrap("Transpose", first, rank());
  second = Wrap("Transpose", second, rank());
  Tensor view = *this;
  std::swap(view.shape_[first], view.shape_[second]);
  std::swap(view.strides_[first], view.strides_[second]);
  return view;
}

Tensor Tensor::Expand(const Shape& shape) const {
  const int64_t added = std::ssize(shape) - rank();
  if (added < 0 || HasNegativeSize(shape)) ThrowMismatch("Expand", shape_, shape);
  Tensor view = *this;
  view.shape_ = shape;
  view.strides_.assign(shape.size(), 0);
  for (int64_t d = 0; d < rank(); ++d) {
    if (shape_[d] == 1) continue;
    if (shape_[d] != shape[d + added]) ThrowMismatch("Expand", shape_, shape);
    view.strides_[d + added] = strides_[d];
  }
  return view;
}

Tensor Tensor::Contiguous() const {
  if (is_contiguous()) return *this;
  return Launch({.name = "clone",
                 .inputs = {*this},
                 .output_shape = shape_,
                 .output_dtype = dtype_,
                 .compute = [](const std::vector<Values>& inputs) { return inputs[0]; }});
}

Tensor Tensor::Reshape(const Shape& shape) const {
  if (HasNegativeSize(shape) || ElementCount(shape) != elements()) {
    ThrowMismatch("Reshape", shape_, shape);
  }
  Tensor view = Contiguous();
  view.shape_ = shape;
  view.strides_.assign(shape.size(), 1);
  for (int64_t d = view.rank() - 1; d > 0; --d) view.strides_[d - 1] = view.strides_[d] * shape[d];
  return view;
}

}  // namespace dryrun
