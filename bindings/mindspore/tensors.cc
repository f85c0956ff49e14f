#include "bindings/mindspore/tensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

namespace dryrun::cann {
namespace {

using Kind = DataType::Kind;

static_assert(std::endian::native == std::endian::little);

constexpr int kSignBit = 1 << 15;

template <typename T>
T Read(const std::byte* element, size_t bytes = sizeof(T)) {
  T value{};
  std::memcpy(&value, element, bytes);
  return value;
}

template <typename T>
void Write(T value, std::byte* element, size_t bytes = sizeof(T)) {
  std::memcpy(element, &value, bytes);
}

// float16 and bfloat16 differ only in where the exponent ends.
struct HalfFormat {
  int one() const { return 1 << fraction_bits; }
  int infinity() const { return kSignBit - one(); }
  int bias() const { return infinity() / one() / 2; }

  Number Decode(int bits) const {
    const int magnitude = bits & ~kSignBit;
    const int exponent = std::max(magnitude / one(), 1);
    Number value = std::ldexp(static_cast<Number>(magnitude - (exponent - 1) * one()),
                              exponent - bias() - fraction_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? INFINITY : NAN;
    return (bits & kSignBit) != 0 ? -value : value;
  }

  int Encode(Number value) const {
    const int sign = std::signbit(value) ? kSignBit : 0;
    if (std::isnan(value)) return infinity() | (one() / 2);
    if (std::isinf(value)) return sign | infinity();
    if (value == 0) return sign;
    const int exponent = std::max(std::ilogb(value) + bias(), 1);
    const Number units = std::rint(std::ldexp(std::abs(value), fraction_bits + bias() - exponent));
    return sign | std::min((exponent - 1) * one() + static_cast<int>(units), infinity());
  }

  int fraction_bits;
};

}  // namespace

DataType DataType::Of(int code) {
  static constexpr std::pair<int, DataType> kTypes[] = {
      {0, {"float32", 4, Kind::kFloat}},      {1, {"float16", 2, Kind::kFloat, 10}},
      {2, {"int8", 1, Kind::kSigned}},        {3, {"int32", 4, Kind::kSigned}},
      {4, {"uint8", 1, Kind::kUnsigned}},     {6, {"int16", 2, Kind::kSigned}},
      {7, {"uint16", 2, Kind::kUnsigned}},    {8, {"uint32", 4, Kind::kUnsigned}},
      {9, {"int64", 8, Kind::kSigned}},       {10, {"uint64", 8, Kind::kUnsigned}},
      {11, {"float64", 8, Kind::kFloat}},     {12, {"bool", 1, Kind::kBool}},
      {16, {"complex64", 8, Kind::kOther}},   {17, {"complex128", 16, Kind::kOther}},
      {27, {"bfloat16", 2, Kind::kFloat, 7}}, {33, {"complex32", 4, Kind::kOther}},
  };
  const auto* found = std::ranges::find(kTypes, code, &std::pair<int, DataType>::first);
  // The rest are strings and numbers of eight bits or fewer.
  return found != std::end(kTypes) ? found->second : DataType{"other", 1, Kind::kOther};
}

Number DataType::Load(const std::byte* element) const {
  if (kind == Kind::kFloat) {
    if (bytes == 2) return HalfFormat{fraction_bits}.Decode(Read<uint16_t>(element));
    return bytes == 4 ? Read<float>(element) : Read<double>(element);
  }
  const auto bits = Read<uint64_t>(element, bytes);
  if (kind != Kind::kSigned) return bits;
  const int unused = 64 - 8 * bytes;
  return static_cast<int64_t>(bits << unused) >> unused;
}

void DataType::Store(Number value, std::byte* element) const {
  if (kind == Kind::kBool) {
    Write(value != 0, element);
  } else if (kind != Kind::kFloat) {
    const bool convertible = value >= -0x1p63L && value < 0x1p64L;
    const auto magnitude = static_cast<uint64_t>(convertible ? std::abs(value) : 0);
    Write(value < 0 ? -magnitude : magnitude, element, bytes);
  } else if (bytes == 2) {
    Write(static_cast<uint16_t>(HalfFormat{fraction_bits}.Encode(value)), element);
  } else if (bytes == 4) {
    Write(static_cast<float>(value), element);
  } else {
    Write(static_cast<double>(value), element);
  }
}

Operand Operand::Dense(Shape shape, DataType type) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * shape[dim - 1];
  }
  return {.type = type, .shape = std::move(shape), .strides = std::move(strides)};
}

TensorSpec Operand::Spec() const {
  const Shape dense = Dense(shape, type).strides;
  bool contiguous = true;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && strides[dim] != dense[dim]) contiguous = false;
  }
  return {
      .shape = shape, .dtype = type.name, .element_bytes = type.bytes, .contiguous = contiguous};
}

}  // namespace dryrun::cann
