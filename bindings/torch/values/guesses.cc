// Guesses at the source: what a healthy run would give where the data is absent.
#include <ATen/EmptyTensor.h>

#include <cmath>

#include "bindings/torch/values/contents.h"
#include "bindings/torch/values/propagation.h"

namespace dryrun::pytorch {
namespace {

// Each row of the output takes the next few indices in turn, so all are used about equally.
bool GuessChoices(const Call& call) {
  const at::Tensor& input = *call.operands[0].tensor;
  const c10::IValue* given = call.op.Find(call.arguments, "dim");
  const bool whole_tensor = input.dim() == 0 || (given != nullptr && given->isNone());
  const int64_t dim =
      whole_tensor ? 0 : c10::maybe_wrap_dim(given != nullptr ? given->toInt() : -1, input.dim());
  const int64_t choices = whole_tensor ? input.numel() : input.size(dim);
  if (choices == 0) return false;
  for (const at::Tensor& output : call.outputs) {
    if (!IsSmall(output)) {
      Forget(output);
    } else if (output.is_floating_point() ||
               (call.outputs.size() > 1 && output.is_same(call.outputs[0]))) {
      StoreUniform(output, Filler({}, output.scalar_type()).item(), Knowledge::kGuessed);
    } else {
      const bool keeps_dim = !whole_tensor && output.dim() == input.dim();
      const at::Tensor rows = keeps_dim ? output.movedim(dim, -1) : output;
      const at::Tensor indices = at::detail::empty_cpu(rows.sizes(), c10::kLong);
      auto* data = static_cast<int64_t*>(indices.mutable_data_ptr());
      for (int64_t i = 0; i < indices.numel(); ++i) data[i] = GuessedIndex(i, choices);
      Store(rows, indices, Knowledge::kGuessed);
    }
  }
  return true;
}

// x != x and |x| == inf are how PyTorch spells isnan and isinf.
std::optional<bool> GuessEquality(const Call& call) {
  const c10::IValue& other = call.arguments[1];
  if (other.isDouble() && !std::isfinite(other.toDouble())) return false;
  if (other.isTensor() && other.toTensor().is_same(call.arguments[0].toTensor())) return true;
  return std::nullopt;
}

// A comparison with a huge number looks for overflow, and finds none.
std::optional<bool> GuessIsAbove(const Call& call) {
  constexpr double kHuge = 1e4;
  const c10::IValue& bound = call.arguments[1];
  if (!call.operands[0].tensor->is_floating_point() || !(bound.isDouble() || bound.isInt())) {
    return std::nullopt;
  }
  const double value = bound.toScalar().toDouble();
  return std::abs(value) >= kHuge ? std::optional(value < 0) : std::nullopt;
}

// Any other large absent mask counts as all true, which plans for the most memory.
std::optional<double> GuessValue(const Call& call, const std::optional<c10::Scalar>& uniform) {
  const at::Tensor& input = *call.operands[0].tensor;
  const std::optional<double> known = uniform ? std::optional(uniform->toDouble()) : std::nullopt;
  const bool counts = !input.is_floating_point() || call.op.name == "count_nonzero";
  const auto reduced =
      static_cast<double>(input.numel()) / static_cast<double>(call.outputs[0].numel());
  switch (call.op.guess) {
    case GuessRule::kNeverTrue:
      return 0;
    case GuessRule::kEqual:
    case GuessRule::kNotEqual:
      if (const auto equal = GuessEquality(call))
        return *equal == (call.op.guess == GuessRule::kEqual);
      return std::nullopt;
    case GuessRule::kAbove:
    case GuessRule::kBelow:
      if (const auto above = GuessIsAbove(call)) {
        return *above == (call.op.guess == GuessRule::kAbove);
      }
      return std::nullopt;
    case GuessRule::kAny:
    case GuessRule::kAll:
      return known.value_or(1) != 0;
    case GuessRule::kSum:
      if (call.op.name == "count_nonzero") return known.value_or(1) != 0 ? reduced : 0;
      return known || counts ? std::optional(known.value_or(1) * reduced) : std::nullopt;
    default:
      break;
  }
  if (known || counts || call.outputs[0].numel() > 1) return known;
  // Programs divide by the difference between the extremes.
  if (call.op.guess == GuessRule::kMean) return std::nullopt;
  return call.op.guess == GuessRule::kLargest ? 1 : 0.25;
}

}  // namespace

bool GuessOutputs(const Call& call) {
  const GuessRule rule = call.op.guess;
  const at::Tensor& input = *call.operands[0].tensor;
  if (rule == GuessRule::kOverflowCheck) {
    const ContentsLock lock;
    const at::Tensor& found_inf = call.arguments[1].toTensor();
    for (const at::Tensor& gradient : call.arguments[0].toTensorVector()) Forget(gradient);
    StoreUniform(found_inf, 0, Knowledge::kGuessed);
    return true;
  }
  if (rule == GuessRule::kChoice) {
    const ContentsLock lock;
    return GuessChoices(call);
  }
  if (call.outputs[0].numel() == 0 || input.is_complex()) return false;
  const std::optional<c10::Scalar> uniform = UniformValue(input);
  const std::optional<double> value = GuessValue(call, uniform);
  if (!value) return false;
  // A large floating-point sum depends on the order of its additions.
  const bool follows =
      uniform && !call.op.pointwise &&
      !(rule == GuessRule::kSum && std::abs(*value) > 0x1p24 && input.is_floating_point());
  const ContentsLock lock;
  StoreUniform(call.outputs[0], *value, follows ? KnowledgeOf(input) : Knowledge::kGuessed);
  return true;
}

}  // namespace dryrun::pytorch
