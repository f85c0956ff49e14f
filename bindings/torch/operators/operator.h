// One path for every operator that would launch a kernel: find its Recipe, allocate its outputs,
// launch it, and work out what is known of their values.
#pragma once

#include <string>

#include "bindings/torch/runtime/buffer.h"

namespace dryrun::pytorch {

// What is true of an operator whatever its arguments.
struct Operator {
  explicit Operator(const c10::OperatorHandle& operator_handle);

  // The argument called `argument_name` in a call's arguments, or null if the schema has none.
  const c10::IValue* Find(c10::ArrayRef<c10::IValue> arguments, const char* argument_name) const;

  c10::OperatorHandle handle;
  // Without namespace and overload.
  std::string name;
  // Bit i is set if argument i is written, and if it is written without being read.
  uint64_t written = 0;
  uint64_t overwritten = 0;
  bool pointwise = false;
  bool is_foreach = false;
  bool is_copy = false;
  bool is_fill = false;
  bool is_embedding = false;
  bool is_random = false;
  // A floating-point argument may set a shape, as in arange. Elsewhere it must stay out of the
  // cache key, because optimizers pass new ones at every step.
  bool floats_set_shapes = false;
  // Small results can be computed by its CPU kernel.
  bool runs_on_host = false;
  // It is only checked, and PyTorch then composes it from others.
  bool is_composite = false;
  GuessRule guess = GuessRule::kNone;
};

// A defined tensor among a call's arguments.
struct Operand {
  const at::Tensor* tensor;
  Buffer* buffer;
  int argument;
  bool read;
  bool written;
};

struct Call {
  const Operator& op;
  c10::ArrayRef<c10::IValue> arguments;
  c10::SmallVector<Operand, 8> operands;
  // The tensors that the call writes: new ones, and then the arguments.
  c10::SmallVector<at::Tensor, 3> outputs;
  // What it returns.
  c10::SmallVector<c10::IValue, 3> results;
};

// Replaces the arguments at the top of `stack` with the results.
void Execute(const Operator& op, torch::jit::Stack& stack);

// Accounts for a kernel that has no Recipe, because its outputs' shapes depend on values.
void LaunchWithoutRecipe(const std::string& name, at::TensorList inputs, at::TensorList outputs);

// Has the card check a composite operator as a whole, and then runs its parts.
void CheckAndCompose(const Operator& op, torch::jit::Stack& stack);

// Makes a boxed kernel of a function that needs its Operator.
torch::CppFunction BoxedKernel(void (*function)(const Operator&, torch::jit::Stack&));

// "aten::add.Tensor". Throws if there is no such operator.
c10::OperatorHandle FindOperator(const std::string& qualified_name);

// Calls `visit` with each tensor in `value`: itself, or the elements of a list.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      if (element.isTensor()) visit(element.toTensor());
    }
  }
}

// `value` with each defined tensor replaced.
c10::IValue MapTensors(const c10::IValue& value,
                       absl::FunctionRef<at::Tensor(const at::Tensor&)> replace);

}  // namespace dryrun::pytorch
