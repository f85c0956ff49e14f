// Tensors and scalars as CANN's C interface describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "simulator/allocator/driver.h"
#include "simulator/kernel.h"

namespace dryrun::cann {

// Holds every int64 exactly.
using Number = long double;

struct DataType {
  enum class Kind : uint8_t { kFloat, kSigned, kUnsigned, kBool, kOther };

  // `code` is an aclDataType.
  static DataType Of(int code);

  // These require a kind other than kOther.
  Number Load(const std::byte* element) const;
  void Store(Number value, std::byte* element) const;

  const char* name = "uint8";
  int bytes = 1;
  Kind kind = Kind::kUnsigned;
  // Of a 16-bit float.
  int fraction_bits = 0;
};

struct Operand {
  static Operand Dense(Shape shape, DataType type);

  int64_t elements() const { return ElementCount(shape); }
  TensorSpec Spec() const;

  DataType type;
  Shape shape;
  // In elements, as is the offset.
  Shape strides;
  int64_t offset = 0;
  Address address = 0;
  // Shows all of its storage.
  bool whole = true;
  // Set for a scalar, which has no address.
  std::optional<Number> value;
};

}  // namespace dryrun::cann
