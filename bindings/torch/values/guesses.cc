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

GuessFacts FactsOf(const Call& call, const std::optional<c10::Scalar>& uniform) {
  const at::Tensor& input = *call.operands[0].tensor;
  GuessFacts facts{input.is_floating_point(), input.numel(), call.outputs[0].numel()};
  if (uniform) facts.uniform = uniform->toDouble();
  if (call.arguments.size() < 2) return facts;
  const c10::IValue& other = call.arguments[1];
  if (other.isDouble() || other.isInt()) facts.compared_with = other.toScalar().toDouble();
  facts.compared_with_itself = other.isTensor() && other.toTensor().is_same(input);
  return facts;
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
  const std::optional<double> value = GuessValue(rule, FactsOf(call, uniform));
  if (!value) return false;
  // A large floating-point sum depends on the order of its additions.
  const bool follows =
      uniform && !call.op.pointwise &&
      !(rule == GuessRule::kSum && std::abs(*value) > 0x1p24 && input.is_floating_point());
  const ContentsLock lock;
  const c10::ScalarType dtype = call.outputs[0].scalar_type();
  // A sum that is too large for its integers wraps round.
  const bool wraps = c10::isIntegralType(dtype, false) && std::abs(*value) < 0x1p63;
  const c10::Scalar stored =
      wraps ? at::Tensor(at::detail::empty_cpu({}, c10::kLong)).fill_(*value).to(dtype).item()
            : c10::Scalar(*value);
  StoreUniform(call.outputs[0], stored, follows ? KnowledgeOf(input) : Knowledge::kGuessed);
  return true;
}

}  // namespace dryrun::pytorch
