// An operator call without its data.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "simulator/formats.h"
#include "tracing/bytes.h"

namespace dryrun {

struct TensorSpec {
  Shape shape;
  // As PyTorch spells it: "bfloat16", "int64".
  std::string dtype;
  // 0 stands for an optional tensor that is absent.
  int element_bytes = 0;
  bool contiguous = true;
  Format format = Format::kND;
  // Its last two dimensions are a row- or column-major matrix, as BLAS can read it.
  bool matrix_layout = true;
  // Empty stands for those of a contiguous tensor.
  Shape strides;
  // Of an input: what the kernel does with it.
  bool read = true;
  bool written = false;

  int64_t elements() const { return element_bytes == 0 ? 0 : ElementCount(shape); }
  Bytes bytes() const { return elements() * element_bytes; }
  // Also sets what follows from them. Requires one for each dimension.
  void SetStrides(absl::Span<const int64_t> given);
};

// An argument, or what an operator record's expression gives. Truth values are the numbers 0 and 1.
class Value {
 public:
  using List = std::vector<Value>;

  // None.
  Value() = default;
  explicit Value(double number) : data_(number) {}
  explicit Value(std::string text) : data_(std::move(text)) {}
  explicit Value(List list) : data_(std::make_shared<const List>(std::move(list))) {}
  explicit Value(TensorSpec tensor) {
    if (tensor.element_bytes > 0) data_ = std::make_shared<const TensorSpec>(std::move(tensor));
  }

  bool is_none() const { return data_.index() == 0; }
  // Each is null if the value is something else.
  const double* number() const { return std::get_if<double>(&data_); }
  const std::string* text() const { return std::get_if<std::string>(&data_); }
  const List* list() const { return Shared<List>(); }
  const TensorSpec* tensor() const { return Shared<TensorSpec>(); }

 private:
  template <typename T>
  const T* Shared() const {
    const auto* held = std::get_if<std::shared_ptr<const T>>(&data_);
    return held == nullptr ? nullptr : held->get();
  }

  std::variant<std::monostate, double, std::string, std::shared_ptr<const List>,
               std::shared_ptr<const TensorSpec>>
      data_;
};

struct Operation {
  // PyTorch's name where there is one, without "aten::" and the overload.
  std::string name;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  // Every other argument that a compiler would specialise on.
  std::string attributes;
  // Attention that skips the scores above the diagonal.
  bool causal = false;
  // By the names in PyTorch's schema. With none, the operator's record names the inputs.
  std::vector<std::pair<std::string, Value>> arguments;
};

}  // namespace dryrun
