#include "bindings/torch/ascend/derivatives.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "absl/strings/strip.h"
#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

// Where each argument of the backward operator comes from, resolved once.
struct Wiring {
  enum class From : uint8_t { kGradient, kArgument, kOutput, kSizes, kDefault };

  c10::OperatorHandle forward;
  c10::OperatorHandle backward;
  std::vector<std::pair<From, int>> sources;
  // By result of the backward operator: the forward argument that it is the gradient of.
  std::vector<int> gradients;
};

Wiring Wire(const c10::OperatorHandle& forward, const Derivative& derivative) {
  Wiring wiring{forward, FindOperator(derivative.backward_operator)};
  bool has_gradient = !derivative.output_gradients.empty();
  for (const c10::Argument& argument : wiring.backward.schema().arguments()) {
    // Attention's gradient calls the scale scale_value.
    std::optional<int> same_name = forward.schema().argumentIndexWithName(argument.name());
    if (!same_name && argument.name() == "scale_value") {
      same_name = forward.schema().argumentIndexWithName("scale");
    }
    const auto place_in = [&argument](const std::vector<std::string>& names) {
      const auto found = std::ranges::find(names, argument.name());
      return found == names.end() ? -1 : static_cast<int>(found - names.begin());
    };
    if (const int output = place_in(derivative.outputs); output >= 0) {
      wiring.sources.emplace_back(Wiring::From::kOutput, output);
    } else if (const int owner = place_in(derivative.output_gradients); owner >= 0) {
      wiring.sources.emplace_back(Wiring::From::kGradient, owner);
    } else if (same_name) {
      wiring.sources.emplace_back(Wiring::From::kArgument, *same_name);
    } else if (absl::string_view name = argument.name(); absl::ConsumeSuffix(&name, "_size")) {
      wiring.sources.emplace_back(
          Wiring::From::kSizes,
          forward.schema().argumentIndexWithName(std::string(name)).value_or(0));
    } else {
      const bool takes_gradient = !has_gradient && !argument.default_value();
      wiring.sources.emplace_back(takes_gradient ? Wiring::From::kGradient : Wiring::From::kDefault,
                                  0);
      has_gradient |= takes_gradient;
    }
  }
  for (const std::string& name : derivative.gradients) {
    wiring.gradients.push_back(forward.schema().argumentIndexWithName(name).value_or(0));
  }
  return wiring;
}

void CallBelowAutograd(const c10::OperatorHandle& handle, Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  handle.callBoxed(stack);
}

// What backward needs beside the saved tensors.
struct Pending : torch::CustomClassHolder {
  const Wiring* wiring = nullptr;
  Stack arguments;
  std::vector<size_t> saved_positions;
  // By differentiable input: which result of the backward operator is its gradient.
  std::vector<size_t> results;
};

struct FusedOperator : torch::autograd::Function<FusedOperator> {
  // `stack` holds the arguments, and gets the results.
  // NOLINTNEXTLINE(readability-identifier-naming): the name that Function looks for.
  static variable_list forward(AutogradContext* context, at::TensorList /*differentiable*/,
                               c10::intrusive_ptr<Pending> pending, Stack* stack) {
    const Wiring& wiring = *pending->wiring;
    const Stack arguments = *stack;
    CallBelowAutograd(wiring.forward, *stack);
    variable_list saved;
    for (size_t i = 0; i < wiring.sources.size(); ++i) {
      const auto [from, index] = wiring.sources[i];
      c10::IValue value =
          wiring.backward.schema().arguments()[i].default_value().value_or(c10::IValue());
      if (from == Wiring::From::kArgument) value = arguments[index];
      if (from == Wiring::From::kOutput) value = (*stack)[index];
      if (from == Wiring::From::kSizes) value = arguments[index].toTensor().sym_sizes();
      if (value.isTensor()) {
        pending->saved_positions.push_back(i);
        saved.push_back(std::exchange(value, c10::IValue()).toTensor());
      }
      pending->arguments.push_back(std::move(value));
    }
    context->save_for_backward(std::move(saved));
    context->saved_data["pending"] = c10::IValue::make_capsule(std::move(pending));
    variable_list outputs;
    variable_list constants;
    for (const c10::IValue& result : *stack) {
      if (!result.isTensor()) continue;
      const std::pair source(Wiring::From::kGradient, static_cast<int>(outputs.size()));
      // A Function cannot return an undefined tensor, so an empty one keeps its place.
      const bool defined = result.toTensor().defined();
      outputs.push_back(defined ? result.toTensor()
                                : at::Tensor(at::detail::empty_cpu({0}, c10::kBool)));
      if (!defined || std::ranges::count(wiring.sources, source) == 0) {
        constants.push_back(outputs.back());
      }
    }
    context->mark_non_differentiable(constants);
    context->set_materialize_grads(outputs.size() > constants.size() + 1);
    return outputs;
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static variable_list backward(AutogradContext* context, const variable_list& output_gradients) {
    const auto pending =
        c10::static_intrusive_pointer_cast<Pending>(context->saved_data["pending"].toCapsule());
    // One for each differentiable input, and none for forward's last two arguments.
    variable_list gradients(pending->results.size() + 2);
    if (std::ranges::none_of(output_gradients, &at::Tensor::defined)) return gradients;
    Stack stack = pending->arguments;
    const variable_list saved = context->get_saved_variables();
    for (size_t i = 0; i < saved.size(); ++i) stack[pending->saved_positions[i]] = saved[i];
    for (size_t i = 0; i < stack.size(); ++i) {
      const auto [from, index] = pending->wiring->sources[i];
      if (from == Wiring::From::kGradient) stack[i] = output_gradients[index];
    }
    pending->wiring->backward.callBoxed(stack);
    for (size_t i = 0; i < pending->results.size(); ++i) {
      const c10::IValue& result = stack[pending->results[i]];
      if (context->needs_input_grad(i) && result.isTensor()) gradients[i] = result.toTensor();
    }
    return gradients;
  }
};

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(Wiring wiring) : wiring_(std::move(wiring)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) {
    Stack own = torch::jit::pop(*stack, handle.schema().arguments().size());
    auto pending = c10::make_intrusive<Pending>();
    pending->wiring = &wiring_;
    variable_list inputs;
    for (size_t i = 0; i < wiring_.gradients.size(); ++i) {
      const c10::IValue& argument = own[wiring_.gradients[i]];
      if (!argument.isTensor() || !argument.toTensor().requires_grad()) continue;
      inputs.push_back(argument.toTensor());
      pending->results.push_back(i);
    }
    if (inputs.empty() || !c10::GradMode::is_enabled()) {
      CallBelowAutograd(handle, own);
    } else {
      const variable_list outputs =
          FusedOperator::apply(at::TensorList(inputs), std::move(pending), &own);
      auto output = outputs.begin();
      for (c10::IValue& result : own) {
        if (!result.isTensor()) continue;
        if (result.toTensor().defined()) result = *output;
        ++output;
      }
    }
    std::ranges::move(own, std::back_inserter(*stack));
  }

 private:
  const Wiring wiring_;
};

}  // namespace

void InstallFusedOperator(const std::string& qualified_name) {
  Kernels(qualified_name.substr(0, qualified_name.find("::")), GetBackend().key)
      .impl(qualified_name.c_str(), BoxedKernel(Execute));
}

void InstallDerivative(const std::string& qualified_name, const Derivative& derivative) {
  Kernels("npu", GetBackend().autograd_key)
      .impl(qualified_name.c_str(),
            torch::CppFunction::makeFromBoxedFunctor(
                std::make_unique<AutogradKernel>(Wire(FindOperator(qualified_name), derivative))));
}

}  // namespace dryrun::pytorch
