#include "bindings/torch/operators/operation.h"

#include <ATen/Context.h>

#include "absl/strings/str_cat.h"

namespace dryrun::pytorch {
namespace {

Value Switch(bool on) { return Value(on ? 1.0 : 0.0); }

Value NameOfFormat(c10::MemoryFormat format) {
  // In the order of PyTorch's numbers.
  constexpr std::array kNames = {"contiguous_format", "preserve_format", "channels_last",
                                 "channels_last_3d"};
  return Value(std::string(kNames.at(static_cast<size_t>(format))));
}

// A host tensor with no dimensions travels as a number, whose value no rule may depend on.
bool IsHostScalar(const at::Tensor& tensor) { return tensor.is_cpu() && tensor.dim() == 0; }

Value ToValue(const c10::IValue& value, const c10::Type& declared) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.defined() && IsHostScalar(tensor) ? Value(1.0) : Value(SpecOf(tensor));
  }
  if (value.isList()) {
    Value::List list;
    for (const c10::IValue& element : value.toListRef()) list.push_back(ToValue(element, declared));
    return Value(std::move(list));
  }
  if (value.isString()) return Value(value.toStringRef());
  if (value.isInt()) {
    const c10::Type& type =
        declared.kind() == c10::TypeKind::OptionalType ? *declared.containedType(0) : declared;
    if (type.kind() == c10::TypeKind::ScalarTypeType) return Value(DtypeName(value.toScalarType()));
    if (type.kind() == c10::TypeKind::MemoryFormatType) return NameOfFormat(value.toMemoryFormat());
  }
  if (value.isInt() || value.isDouble() || value.isBool())
    return Value(value.toScalar().toDouble());
  return {};
}

// CANN promotes its tensors whatever their ranks. A number counts only if it is of a higher kind.
c10::ScalarType Promoted(const Call& call) {
  std::optional<c10::ScalarType> promoted;
  bool has_fraction = std::ranges::any_of(call.arguments, &c10::IValue::isDouble);
  for (const Operand& operand : call.operands) {
    const c10::ScalarType dtype = operand.tensor->scalar_type();
    if (IsHostScalar(*operand.tensor)) {
      has_fraction |= c10::isFloatingType(dtype);
    } else if (operand.read) {
      // PyTorch cannot promote the newer dtypes, which come after these.
      const auto is_plain = [](c10::ScalarType each) {
        return each <= c10::kBool || each == c10::kBFloat16;
      };
      if (!promoted) promoted = dtype;
      if (is_plain(*promoted) && is_plain(dtype)) promoted = c10::promoteTypes(*promoted, dtype);
    }
  }
  const bool widens = has_fraction && promoted && c10::isIntegralType(*promoted, true);
  return widens ? c10::kFloat : promoted.value_or(c10::kFloat);
}

}  // namespace

std::string DtypeName(c10::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

c10::ScalarType DtypeCalled(const std::string& name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  TORCH_CHECK_VALUE(dtypes.contains(name), "an operator's record names no dtype: ", name);
  return dtypes.at(name);
}

TensorSpec SpecOf(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  TensorSpec spec{.shape{tensor.sizes().begin(), tensor.sizes().end()},
                  .dtype = DtypeName(tensor.scalar_type()),
                  .element_bytes = static_cast<int>(tensor.element_size()),
                  .format = FormatOf(tensor)};
  spec.SetStrides(tensor.strides());
  return spec;
}

TensorSpec SpecOf(const Layout& layout) {
  if (layout.dtype == c10::ScalarType::Undefined) return {};
  return {.shape{layout.sizes.begin(), layout.sizes.end()},
          .dtype = DtypeName(layout.dtype),
          .element_bytes = static_cast<int>(c10::elementSize(layout.dtype)),
          .format = layout.format.value_or(BaseFormat(layout.sizes.size()))};
}

Operation NewOperation(const std::string& name) {
  const Simulator& simulator = GetSimulator();
  return {.name = name,
          .arguments = {{"jit_compile", Switch(simulator.jit_compile())},
                        {"internal_formats", Switch(simulator.internal_formats())},
                        {"deterministic", Switch(at::globalContext().deterministicAlgorithms())}}};
}

Operation Describe(const Call& call, c10::ArrayRef<c10::IValue> resized) {
  Operation operation = NewOperation(call.op.name);
  const c10::FunctionSchema& schema = call.op.handle.schema();
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& declared = schema.arguments()[i];
    const c10::IValue& argument = (declared.is_out() ? resized : call.arguments)[i];
    operation.arguments.emplace_back(declared.name(), ToValue(argument, *declared.real_type()));
    bool is_tensor = false;
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      is_tensor = true;
      if (tensor.defined() && tensor.is_cpu()) return;
      TensorSpec& spec =
          (declared.is_out() ? operation.outputs : operation.inputs).emplace_back(SpecOf(tensor));
      spec.read = (call.op.overwritten >> (i % 64) & 1) == 0;
      spec.written = (call.op.written >> (i % 64) & 1) != 0;
    });
    // Kernels take Scalar arguments as data.
    const bool is_data = declared.type()->kind() == c10::TypeKind::NumberType ||
                         argument.isDouble() || (argument.isList() && !argument.isIntList());
    if (!is_tensor && !is_data && !argument.isGenerator()) {
      absl::StrAppend(&operation.attributes, c10::str(argument), ";");
    }
  }
  operation.arguments.emplace_back("overload", Value(schema.overload_name()));
  operation.arguments.emplace_back("promoted", Value(DtypeName(Promoted(call))));
  return operation;
}

ResultLayout CheckMemoryFormat(const std::string& name, c10::MemoryFormat format) {
  Operation operation = NewOperation(name);
  operation.arguments.emplace_back("memory_format", NameOfFormat(format));
  Simulator& simulator = GetSimulator();
  const std::shared_ptr<const Kernel> kernel = simulator.card().Prepare(std::move(operation));
  Check(simulator.Check(kernel, CurrentContext(Resolve(-1))));
  return kernel->layout;
}

}  // namespace dryrun::pytorch
