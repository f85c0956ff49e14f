// Makes a Recipe: checks the call as the card would, and asks the Meta kernel for its results.
#include "bindings/torch/operators/recipe.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <c10/util/strides.h>

#include <map>

#include "absl/strings/match.h"
#include "bindings/torch/operators/operation.h"

namespace dryrun::pytorch {
namespace {

using torch::jit::Stack;

// Host scalars mix freely, as do host indices and a few lists of lengths and factors.
bool MayBeOnHost(const Call& call, const Operand& operand) {
  const std::string& argument = call.op.handle.schema().arguments()[operand.argument].name();
  if (operand.tensor->dim() == 0 && !operand.written) return true;
  // These only ask whether a library's kernel applies.
  if (call.op.name.starts_with("_use_")) return true;
  return (argument == "indices" && absl::StrContains(call.op.name, "index")) ||
         argument == "scalars" || argument == "state_steps" || argument == "seq_len" ||
         argument == "seqlen" || argument == "context_lens" ||
         absl::EndsWith(argument, "_lengths") || absl::StartsWith(argument, "actual_seq");
}

c10::DeviceIndex CommonDevice(const Call& call) {
  const auto on_card =
      std::ranges::find_if(call.operands, [](const Operand& each) { return OnCard(*each.tensor); });
  if (on_card == call.operands.end()) {
    const c10::IValue* device = call.op.Find(call.arguments, "device");
    return Resolve(device != nullptr && device->isDevice() ? device->toDevice().index()
                                                           : c10::DeviceIndex{-1});
  }
  const c10::Device device = on_card->tensor->device();
  for (const Operand& operand : call.operands) {
    const c10::Device other = operand.tensor->device();
    const bool crosses = call.op.is_copy || call.op.name == "_foreach_copy_";
    TORCH_CHECK(other == device || crosses || (other.is_cpu() && MayBeOnHost(call, operand)),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device, " and ", other, "! (when checking argument ",
                call.op.handle.schema().arguments()[operand.argument].name(), " of ", call.op.name,
                ")");
  }
  for (const c10::IValue& argument : call.arguments) {
    TORCH_CHECK(!argument.isGenerator() || argument.toGenerator().device().type() == device.type(),
                "Expected a '", c10::DeviceTypeName(device.type(), true),
                "' device type for generator but found '", argument.toGenerator().device().type(),
                "'");
  }
  return device.index();
}

// Meta kernels let these through.
void CheckMatchingDtypes(const Call& call) {
  const std::string& name = call.op.name;
  const bool is_product = name == "mm" || name == "addmm" || name == "mv" || name == "addmv";
  if (name != "convolution" && !(is_product && GetBackend().is_cuda())) return;
  const c10::ScalarType first = call.operands[0].tensor->scalar_type();
  for (const Operand& operand : call.operands) {
    TORCH_CHECK(operand.written || operand.tensor->scalar_type() == first ||
                    call.op.Find(call.arguments, "out_dtype") != nullptr,
                name, ": expected its tensors to have the same dtype, but got ", first, " and ",
                operand.tensor->scalar_type());
  }
}

at::Tensor ToMeta(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Stack CallMeta(const Operator& op, Stack stack) {
  const PlainDispatch plain;
  op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  return stack;
}

// A foreach call has hundreds of tensors in a handful of shapes, and Meta kernels are slow: ask
// about each distinct element once.
Stack CallForeachMeta(const Operator& op, Stack stack) {
  const size_t length = stack[0].toListRef().size();
  const auto per_element = [length](const c10::IValue& argument) {
    return argument.isList() && argument.toListRef().size() == length;
  };
  std::map<std::string, size_t> position_of;
  std::vector<size_t> positions;
  std::vector<size_t> kept;
  for (size_t i = 0; i < length; ++i) {
    std::string description;
    for (const c10::IValue& argument : stack) {
      if (!per_element(argument)) continue;
      const c10::IValue& element = argument.toListRef()[i];
      description += element.isTensor()
                         ? c10::str(element.toTensor().sizes(), element.toTensor().strides(),
                                    element.toTensor().scalar_type())
                         : element.tagKind();
    }
    const auto [entry, is_new] = position_of.try_emplace(description, kept.size());
    if (is_new) kept.push_back(i);
    positions.push_back(entry->second);
  }
  const auto select = [](const c10::IValue& list, const std::vector<size_t>& indices) {
    c10::impl::GenericList selected(list.toList().elementType());
    for (const size_t index : indices) selected.push_back(list.toListRef()[index]);
    return selected;
  };
  for (c10::IValue& argument : stack) {
    if (per_element(argument)) argument = select(argument, kept);
  }
  Stack results = CallMeta(op, std::move(stack));
  for (c10::IValue& result : results) result = select(result, positions);
  return results;
}

Stack Infer(const Call& call, const Stack& arguments) {
  const Operator& op = call.op;
  const bool has_meta =
      op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta) &&
      (op.handle.hasKernelForDispatchKey(c10::DispatchKey::Meta) ||
       op.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
       op.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
       op.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional));
  // Fused optimizers and the like change no shape, and their Meta kernels are slow or missing.
  const bool only_updates = op.handle.schema().returns().empty() && absl::EndsWith(op.name, "_");
  if (only_updates && (!op.is_foreach || op.Find(call.arguments, "scalars") != nullptr)) return {};
  TORCH_CHECK_NOT_IMPLEMENTED(has_meta, "dryrun cannot simulate ", op.handle.operator_name(),
                              ": it has no Meta kernel to give its output shapes. Describe it with "
                              "torch.library.register_fake.");
  return op.is_foreach && arguments[0].isList() ? CallForeachMeta(op, arguments)
                                                : CallMeta(op, arguments);
}

int AliasedArgument(const c10::FunctionSchema& schema, const c10::Argument& result) {
  for (size_t i = 0; result.alias_info() != nullptr && i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->beforeSets() == result.alias_info()->beforeSets()) {
      return static_cast<int>(i);
    }
  }
  return -1;
}

Recipe::Result DescribeResult(const c10::IValue& value, const c10::Argument& declared) {
  Recipe::Result result{.is_list = value.isList()};
  // Python returns None for an undefined tensor.
  if (value.isNone() && declared.type()->kind() == c10::TypeKind::TensorType)
    result.layouts.emplace_back();
  ForEachTensor(value, [&result](const at::Tensor& tensor) {
    result.layouts.push_back(tensor.defined() ? Layout::Like(tensor) : Layout{});
  });
  result.has_tensors = !result.layouts.empty() || value.isTensorList();
  if (!result.has_tensors) result.constant = value;
  return result;
}

void Restride(ResultLayout wanted, Layout& layout) {
  const size_t rank = layout.sizes.size();
  if (wanted == ResultLayout::kContiguous) {
    const c10::DimVector strides = c10::contiguous_strides(layout.sizes);
    layout.strides.assign(strides.begin(), strides.end());
  } else if (wanted == ResultLayout::kChannelsLast && (rank == 4 || rank == 5)) {
    const c10::IntArrayRef sizes = layout.sizes;
    const std::vector<int64_t> strides = rank == 4 ? c10::get_channels_last_strides_2d(sizes)
                                                   : c10::get_channels_last_strides_3d(sizes);
    layout.strides.assign(strides.begin(), strides.end());
  }
}

void Change(const ResultChange& change, Recipe::Result& result) {
  result.on_side_stream |= change.on_side_stream;
  result.staged |= change.staged;
  for (Layout& layout : result.layouts) {
    if (layout.dtype == c10::ScalarType::Undefined) continue;
    if (change.shape || change.dtype) {
      layout = Layout::Like(
          at::detail::empty_meta(change.shape ? c10::IntArrayRef(*change.shape) : layout.sizes,
                                 change.dtype ? DtypeCalled(*change.dtype) : layout.dtype));
    }
    if (change.format) layout.SetFormat(*change.format);
  }
}

// Where the card's results differ from what the Meta kernel describes.
void FollowRecord(const Operator& op, Recipe& recipe) {
  // Any other operator's fake kernel is the only description of it.
  const ResultLayout wanted =
      op.handle.schema().name().starts_with("aten::") ? recipe.kernel->layout : ResultLayout::kKept;
  for (Recipe::Result& result : recipe.results) {
    for (Layout& layout : result.layouts) Restride(wanted, layout);
  }
  for (auto& [operand, layout] : recipe.resizes) Restride(wanted, layout);
  for (const ResultChange& change : recipe.kernel->result_changes) {
    if (change.index < recipe.results.size()) Change(change, recipe.results[change.index]);
  }
}

// The card's own refusal says more than what a Meta kernel makes of the same arguments.
Stack InferOrRefuse(const Call& call, const Stack& arguments) {
  try {
    return Infer(call, arguments);
  } catch (const std::exception&) {
    Check(GetSimulator().card().Prepare(Describe(call, call.arguments))->support);
    throw;
  }
}

}  // namespace

Recipe MakeRecipe(const Call& call) {
  const Card& card = GetSimulator().card();
  if (call.op.is_composite) {
    return {.device = Resolve(-1), .kernel = card.Prepare(Describe(call, call.arguments))};
  }
  Recipe recipe{.device = CommonDevice(call)};
  CheckMatchingDtypes(call);
  for (const Operand& operand : call.operands) {
    if (operand.written && call.op.name == "cat") at::assert_no_internal_overlap(*operand.tensor);
  }
  Stack arguments;
  std::vector<at::Tensor> meta_operands;
  for (const c10::IValue& argument : call.arguments) {
    if (argument.isDevice() || argument.isGenerator()) {
      arguments.push_back(argument.isDevice() ? c10::IValue(c10::Device(c10::kMeta))
                                              : c10::IValue());
      continue;
    }
    arguments.push_back(MapTensors(argument, [&meta_operands](const at::Tensor& tensor) {
      return meta_operands.emplace_back(ToMeta(tensor));
    }));
  }
  const Stack values = InferOrRefuse(call, arguments);
  const c10::FunctionSchema& schema = call.op.handle.schema();
  for (size_t i = 0; i < values.size(); ++i) {
    const int argument = AliasedArgument(schema, schema.returns()[i]);
    recipe.results.push_back(argument >= 0 ? Recipe::Result{.argument = argument}
                                           : DescribeResult(values[i], schema.returns()[i]));
  }
  for (size_t i = 0; i < call.operands.size(); ++i) {
    if (call.operands[i].written && meta_operands[i].sizes() != call.operands[i].tensor->sizes()) {
      TORCH_CHECK(!call.operands[i].read || !call.op.pointwise, "output with shape ",
                  call.operands[i].tensor->sizes(), " doesn't match the broadcast shape ",
                  meta_operands[i].sizes());
      recipe.resizes.emplace_back(i, Layout::Like(meta_operands[i]));
    }
  }
  Operation operation = Describe(call, arguments);
  for (const Recipe::Result& result : recipe.results) {
    for (const Layout& layout : result.layouts) operation.outputs.push_back(SpecOf(layout));
  }
  recipe.kernel = card.Prepare(std::move(operation));
  FollowRecord(call.op, recipe);
  return recipe;
}

}  // namespace dryrun::pytorch
