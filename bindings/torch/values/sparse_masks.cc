#include "bindings/torch/values/sparse_masks.h"

#include <ATen/EmptyTensor.h>

#include <cmath>

#include "bindings/torch/values/contents.h"

namespace dryrun::pytorch {
namespace {

std::optional<double> KeptDensity(const at::Tensor& tensor) {
  const Buffer* buffer = BufferOf(tensor);
  const bool is_absent = buffer != nullptr && buffer->contents.knowledge == Knowledge::kAbsent;
  return is_absent ? buffer->contents.density : std::nullopt;
}

double Ratio(const at::Tensor& part, const at::Tensor& whole) {
  return static_cast<double>(part.numel()) / static_cast<double>(whole.numel());
}

// Whole numbers that add up as `mean` does.
int64_t EvenShare(double mean, int64_t index) {
  const auto before = static_cast<double>(index);
  return std::llround(mean * (before + 1)) - std::llround(mean * before);
}

void StoreCounts(const at::Tensor& result, double mean) {
  const ContentsLock lock;
  if (!IsSmall(result)) {
    StoreUniform(result, std::round(mean), Knowledge::kGuessed);
    return;
  }
  const at::Tensor counts = at::detail::empty_cpu(result.sizes(), c10::kLong);
  auto* data = static_cast<int64_t*>(counts.mutable_data_ptr());
  for (int64_t i = 0; i < counts.numel(); ++i) data[i] = EvenShare(mean, i);
  Store(result, counts, Knowledge::kGuessed);
}

// As in zeros.scatter(dim, chosen, 1).
bool MarksChoices(const Call& call) {
  if (call.op.name != "scatter" && call.op.name != "scatter_") return false;
  const std::optional<c10::Scalar> before = UniformValue(call.arguments[0].toTensor());
  const c10::IValue& mark = call.arguments[3];
  return before && before->toComplexDouble() == 0.0 && mark.isScalar() &&
         mark.toScalar().toComplexDouble() == 1.0;
}

}  // namespace

std::optional<double> DensityOf(const at::Tensor& mask) {
  if (const std::optional<c10::Scalar> uniform = UniformValue(mask)) {
    return uniform->toComplexDouble() == 0.0 ? 0 : 1;
  }
  if (KnowledgeOf(mask) == Knowledge::kAbsent || mask.numel() == 0) return KeptDensity(mask);
  const ContentsLock lock;
  return HostView(mask).count_nonzero().item<double>() / static_cast<double>(mask.numel());
}

void StoreDensity(const at::Tensor& mask, double density) {
  const ContentsLock lock;
  Forget(mask);
  Buffer* buffer = BufferOf(mask);
  if (buffer == nullptr || !CoversStorage(mask)) return;
  if (!IsSmall(mask)) {
    buffer->contents.density = density;
    return;
  }
  const at::Tensor marks = at::detail::empty_cpu(mask.sizes(), c10::kBool);
  auto* data = static_cast<bool*>(marks.mutable_data_ptr());
  const int64_t columns = marks.dim() > 0 ? marks.size(-1) : 1;
  for (int64_t i = 0; i < marks.numel(); ++i) {
    // Each row is turned further, or all would mark the same columns.
    const int64_t row = i / columns;
    data[row * columns + (i + row) % columns] = EvenShare(density, i) > 0;
  }
  Store(mask, marks, Knowledge::kGuessed);
}

bool CarryDensity(const Call& call) {
  if (call.outputs.size() != 1 || call.operands.empty() || call.outputs[0].numel() == 0) {
    return false;
  }
  const at::Tensor& result = call.outputs[0];
  const std::optional<double> density = KeptDensity(*call.operands.back().tensor);
  if (density && (call.op.is_copy || call.op.name == "clone")) {
    StoreDensity(result, *density);
  } else if (density && (call.op.guess == GuessRule::kSum || call.op.guess == GuessRule::kCount)) {
    StoreCounts(result, *density * Ratio(*call.operands.back().tensor, result));
  } else if (MarksChoices(call) && !IsSmall(result)) {
    StoreDensity(result, std::min(Ratio(call.arguments[2].toTensor(), result), 1.0));
  } else {
    return false;
  }
  return true;
}

}  // namespace dryrun::pytorch
