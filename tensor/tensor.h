// A tensor proxy for C++ programs: a shape, a dtype and a share in some device memory.
//
// In a dry run its storage is taken from the current Simulator and given back when the last view
// goes; only small tensors have values (see values.h). With simulation off it is a plain and slow
// host tensor, so that code which branches on values can be tested both ways. It is no tensor
// library: there is no autograd and no mutation.
//
// Errors are thrown as StatusError, because operators have no room for a Status. A Tensor is
// immutable, and so thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/string_view.h"
#include "simulator/kernel.h"
#include "simulator/ledger.h"
#include "tensor/values.h"

namespace dryrun {

enum class DType : uint8_t { kBool, kInt64, kFloat16, kBFloat16, kFloat32 };

// In row-major order. Half-precision values are kept at fp32 precision.
using Values = std::vector<double>;

class Tensor;

// Any operator, for Launch.
struct OperatorCall {
  // PyTorch's name for it selects the card's workspace rules.
  std::string name;
  std::vector<Tensor> inputs;
  Shape output_shape;
  DType output_dtype = DType::kFloat32;
  // Gives the output from the inputs' values. Without it the output is absent.
  std::function<Values(const std::vector<Values>&)> compute;
  // What a compiler would specialise on, beside shapes and dtypes.
  std::string attributes;
  // What fills an absent output when it is read, if the usual filler would be implausible.
  // Without it, the rule in the operator's record decides.
  std::optional<double> guess;
  // The number that a comparison tests its input against.
  std::optional<double> compared_with;
};

// Allocates the output, and the workspace for as long as the kernel runs.
Tensor Launch(const OperatorCall& call);

class Tensor {
 public:
  static Tensor Full(const Shape& shape, double value, DType dtype = DType::kFloat32);
  static Tensor Ones(const Shape& shape, DType dtype = DType::kFloat32);
  static Tensor FromValues(const Shape& shape, Values values, DType dtype = DType::kFloat32);
  // Contents unknown. Parameter also counts it as one in the report.
  static Tensor Empty(const Shape& shape, DType dtype = DType::kFloat32);
  static Tensor Parameter(const Shape& shape, DType dtype = DType::kFloat32);

  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  DType dtype() const { return dtype_; }
  int64_t rank() const { return std::ssize(shape_); }
  int64_t elements() const { return ElementCount(shape_); }
  bool is_contiguous() const;
  Knowledge knowledge() const;

  // Views, which share storage. A negative index or dimension counts from the end.
  Tensor operator[](int64_t index) const;
  Tensor Slice(int64_t dimension, int64_t begin, int64_t end) const;
  Tensor Transpose(int64_t first, int64_t second) const;
  Tensor Expand(const Shape& shape) const;
  // These two copy a tensor that is not contiguous.
  Tensor Reshape(const Shape& shape) const;
  Tensor Contiguous() const;

  // Host reads. In a dry run each warns once per unique stack.
  double Item() const;
  Values ToVector() const;
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  explicit operator Number() const {
    return static_cast<Number>(Item());
  }

 private:
  struct Storage;
  friend Tensor Launch(const OperatorCall& call);

  Tensor(const Shape& shape, DType dtype, const Site& site, std::optional<Category> category = {});

  TensorSpec Spec() const;
  Values Gather() const;
  Values Read(absl::string_view operation) const;

  std::shared_ptr<Storage> storage_;
  Shape shape_;
  Shape strides_;
  int64_t offset_ = 0;
  DType dtype_;
};

}  // namespace dryrun
