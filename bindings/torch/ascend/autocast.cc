// Autocast for the NPU: one boxed kernel for each policy, over lists that Python supplies.
#include "bindings/torch/install.h"
#include "bindings/torch/operators/operator.h"

// Declared here because ATen/autocast_mode.h includes every operator's header.
// NOLINTBEGIN(readability-identifier-naming)
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast
// NOLINTEND(readability-identifier-naming)

namespace dryrun::pytorch {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastPrivateUse1;

bool IsEligible(const at::Tensor& tensor) {
  return OnCard(tensor) && tensor.is_floating_point() && tensor.scalar_type() != c10::kDouble;
}

void CallWithInputsAs(c10::ScalarType dtype, const c10::OperatorHandle& handle, Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kKey);
  // Right to left, as GCC evaluates the arguments of PyTorch's own wrappers.
  const auto count = static_cast<int64_t>(handle.schema().arguments().size());
  for (auto argument = stack.rbegin(); argument != stack.rbegin() + count; ++argument) {
    *argument = MapTensors(*argument, [dtype](const at::Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, GetBackend().type);
    });
  }
  handle.callBoxed(stack);
}

void LowerPrecision(const c10::OperatorHandle& handle, Stack* stack) {
  CallWithInputsAs(at::autocast::get_autocast_dtype(GetBackend().type), handle, *stack);
}

void Fp32(const c10::OperatorHandle& handle, Stack* stack) {
  CallWithInputsAs(c10::kFloat, handle, *stack);
}

void Promote(const c10::OperatorHandle& handle, Stack* stack) {
  c10::ScalarType widest = at::autocast::get_autocast_dtype(GetBackend().type);
  for (const c10::IValue& argument : torch::jit::last(*stack, handle.schema().arguments().size())) {
    ForEachTensor(argument, [&widest](const at::Tensor& tensor) {
      if (IsEligible(tensor) && tensor.scalar_type() == c10::kFloat) widest = c10::kFloat;
    });
  }
  CallWithInputsAs(widest, handle, *stack);
}

// Asks for an fp32 result, unless the caller chose a dtype.
void Fp32Result(const c10::OperatorHandle& handle, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kKey);
  c10::IValue* arguments = stack->data() + stack->size() - handle.schema().arguments().size();
  const std::optional<int> dtype = handle.schema().argumentIndexWithName("dtype");
  if (dtype && arguments[*dtype].isNone() && IsEligible(arguments[0].toTensor())) {
    arguments[*dtype] = c10::kFloat;
  }
  handle.callBoxed(stack);
}

void Refuse(const c10::OperatorHandle& /*handle*/, Stack* /*stack*/) {
  TORCH_CHECK(
      false,
      "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
      "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss.");
}

torch::CppFunction KernelFor(const std::string& policy) {
  using torch::CppFunction;
  if (policy == "lower_precision") return CppFunction::makeFromBoxedFunction<LowerPrecision>();
  if (policy == "fp32") return CppFunction::makeFromBoxedFunction<Fp32>();
  if (policy == "fp32_result") return CppFunction::makeFromBoxedFunction<Fp32Result>();
  if (policy == "promote") return CppFunction::makeFromBoxedFunction<Promote>();
  TORCH_CHECK_VALUE(policy == "refuse", "unknown autocast policy ", policy);
  return CppFunction::makeFromBoxedFunction<Refuse>();
}

}  // namespace

void InstallAutocast(const std::map<std::string, std::vector<std::string>>& operators_by_policy) {
  Kernels("_", kKey).fallback(torch::CppFunction::makeFallthrough());
  for (const auto& [policy, operators] : operators_by_policy) {
    for (const std::string& name : operators)
      Kernels("aten", kKey).impl(name.c_str(), KernelFor(policy));
  }
}

}  // namespace dryrun::pytorch
