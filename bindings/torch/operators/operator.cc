#include "bindings/torch/operators/operator.h"

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "bindings/torch/compat.h"
#include "bindings/torch/install.h"
#include "bindings/torch/operators/operation.h"
#include "bindings/torch/operators/recipe.h"
#include "bindings/torch/values/capture.h"
#include "bindings/torch/values/host_reads.h"
#include "bindings/torch/values/propagation.h"
#include "simulator/session.h"

namespace dryrun::pytorch {
namespace {

using c10::DispatchKey;

// Reads its Operator at the first call: most of the two thousand kernels never get one.
class OperatorKernel final : public c10::OperatorKernel {
 public:
  using Function = void (*)(const Operator&, torch::jit::Stack&);

  explicit OperatorKernel(Function function) : function_(function) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    std::call_once(once_, [&] { op_ = std::make_unique<Operator>(handle); });
    function_(*op_, *stack);
  }

 private:
  Function function_;
  std::once_flag once_;
  std::unique_ptr<Operator> op_;
};

void Fallback(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  Execute(Operator(handle), *stack);
}

// An operator of the user's may have a kernel that calls a real card's libraries, so its fake
// kernel comes first.
void PreferFakeKernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() == GetBackend().key) {
    const bool reads_shapes = handle.schema().name() == "torchvision::nms";
    (reads_shapes ? ReadShapes : Execute)(Operator(handle), *stack);
  } else {
    handle.redispatchBoxed(keys, stack);
  }
}

bool IsView(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

// A composite kernel would win over a fallback, and its temporaries are not the card's. So we take
// every operator for which a real backend has a kernel of its own.
bool NeedsOwnKernel(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  const auto has = [&handle](DispatchKey key) { return handle.hasKernelForDispatchKey(key); };
  if (IsView(schema)) return false;
  if (has(DispatchKey::CPU) || name == "copy_" || name == "clone") return true;
  if (GetBackend().is_cuda() && has(DispatchKey::CUDA)) return true;
  if (has(DispatchKey::CompositeImplicitAutograd)) return false;
  const bool composite = has(DispatchKey::CompositeExplicitAutograd) ||
                         has(DispatchKey::CompositeExplicitAutogradNonFunctional);
  // Generated out= forms only call the functional one and copy.
  return !composite ||
         (!handle.hasTag(at::Tag::generated) &&
          (absl::StartsWith(name, "_foreach_") || GetSimulator().card().RunsAsOneKernel(name)));
}

// The calls of this thread stand for an operator that the card has whole.
thread_local int depth_in_composites = 0;

Context LaunchContext(c10::DeviceIndex device) {
  Context context = CurrentContext(device);
  context.checked = depth_in_composites > 0;
  return context;
}

void NameUncountedTensor(Buffer& buffer) {
  if (std::exchange(buffer.named_in_session, SessionGeneration()) == SessionGeneration()) return;
  GetSimulator().AddNote(
      "uncounted_tensors", Severity::kWarning,
      c10::str("Tensors made at ", LocationOf(buffer.allocation->site.stack),
               ", in another dry run, are used in this one, whose figures leave them out."));
}

c10::IValue MakeResult(const Recipe::Result& result, const Context& context, Call& call) {
  if (result.argument >= 0) return call.arguments[result.argument];
  if (!result.has_tensors) return result.constant;
  const auto make = [&](const Layout& layout) -> at::Tensor {
    if (layout.dtype == c10::ScalarType::Undefined) return {};
    const at::Tensor stage = result.staged ? NewTensor(layout, context) : at::Tensor();
    if (!result.on_side_stream) return call.outputs.emplace_back(NewTensor(layout, context));
    return call.outputs.emplace_back(NewSideStreamTensor(layout, context));
  };
  if (!result.is_list) return make(result.layouts[0]);
  c10::List<at::Tensor> list;
  list.reserve(result.layouts.size());
  for (const Layout& layout : result.layouts) list.push_back(make(layout));
  return list;
}

}  // namespace

void Execute(const Operator& op, torch::jit::Stack& stack) {
  const size_t count = op.handle.schema().arguments().size();
  Call call{op, torch::jit::last(stack, count)};
  if (op.is_copy &&
      CopyBetweenHostAndCard(call.arguments[0].toTensor(), call.arguments[1].toTensor(),
                             call.arguments[2].toBool())) {
    torch::jit::drop(stack, count - 1);
    return;
  }
  const std::shared_ptr<const Recipe> recipe = FindRecipe(call);
  Context context = LaunchContext(recipe->device);
  context.tf32 =
      recipe->kernel->tf32_duration > 0 && compat::AllowsTf32(recipe->kernel->is_convolution);
  for (const auto& [index, layout] : recipe->resizes) {
    Operand& operand = call.operands[index];
    const PlainDispatch plain;
    operand.tensor->resize_(layout.sizes).as_strided_(layout.sizes, layout.strides);
    operand.buffer = BufferOf(*operand.tensor);
  }
  for (const Recipe::Result& result : recipe->results) {
    call.results.push_back(MakeResult(result, context, call));
  }
  const Simulator* simulator = &GetSimulator();
  for (const Operand& operand : call.operands) {
    if (operand.buffer != nullptr && operand.buffer->simulator.get() != simulator) {
      NameUncountedTensor(*operand.buffer);
    }
    if (operand.written) call.outputs.push_back(*operand.tensor);
  }
  const Bytes aside = recipe->kernel->side_stream_bytes;
  const at::Tensor scratch =
      aside > 0 ? NewSideStreamTensor({{aside}, {1}, c10::kByte, aside}, context) : at::Tensor();
  Check(GetSimulator().Launch(recipe->kernel, context));
  if (Capture* capture = Capture::Current()) {
    capture->Add(call, recipe->kernel, context.DurationOf(*recipe->kernel));
  } else {
    SetOutputValues(call);
  }
  torch::jit::drop(stack, count);
  for (c10::IValue& result : call.results) stack.push_back(std::move(result));
}

void CheckAndCompose(const Operator& op, torch::jit::Stack& stack) {
  Call call{op, torch::jit::last(stack, op.handle.schema().arguments().size())};
  // A fake tensor or a DTensor has no sizes that a card would see.
  bool is_plain = true;
  for (const c10::IValue& argument : call.arguments) {
    ForEachTensor(argument, [&is_plain](const at::Tensor& tensor) {
      is_plain &= !tensor.defined() || (!tensor.key_set().has(DispatchKey::Python) &&
                                        tensor.layout() == c10::kStrided && tensor.has_storage());
    });
  }
  if (is_plain && depth_in_composites == 0) {
    const std::shared_ptr<const Recipe> recipe = FindRecipe(call);
    Check(GetSimulator().Check(recipe->kernel, CurrentContext(recipe->device)));
  }
  depth_in_composites += is_plain ? 1 : 0;
  const absl::Cleanup leave = [is_plain] { depth_in_composites -= is_plain ? 1 : 0; };
  op.handle.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack);
}

void LaunchWithoutRecipe(const std::string& name, at::TensorList inputs, at::TensorList outputs) {
  Operation operation{name};
  for (const at::Tensor& input : inputs) operation.inputs.push_back(SpecOf(input));
  for (const at::Tensor& output : outputs) operation.outputs.push_back(SpecOf(output));
  Simulator& simulator = GetSimulator();
  Check(simulator.Launch(simulator.card().Prepare(std::move(operation)),
                         LaunchContext(inputs[0].device().index())));
}

c10::IValue MapTensors(const c10::IValue& value,
                       absl::FunctionRef<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(MapTensors(element, replace));
  return list;
}

torch::CppFunction BoxedKernel(void (*function)(const Operator&, torch::jit::Stack&)) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OperatorKernel>(function));
}

void InstallOperators() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (name.getNamespace() != "aten" || !handle) continue;
    if (NeedsOwnKernel(*handle)) {
      Kernels("aten", GetBackend().key).impl(c10::toString(name).c_str(), BoxedKernel(Execute));
    } else if (handle->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
               GetSimulator().card().ChecksWhole(name.name.substr(name.name.find("::") + 2))) {
      for (const DispatchKey key : {GetBackend().key, GetBackend().autograd_key}) {
        Kernels("aten", key).impl(c10::toString(name).c_str(), BoxedKernel(CheckAndCompose));
      }
    }
  }
  Kernels("_", GetBackend().key).fallback(torch::CppFunction::makeFromBoxedFunction<Fallback>());
}

void AdoptOperator(const std::string& qualified_name) {
  static auto* const adopted = new absl::flat_hash_set<std::string>;
  if (!adopted->insert(qualified_name).second) return;
  Kernels(qualified_name.substr(0, qualified_name.find("::")), DispatchKey::BackendSelect)
      .impl(qualified_name.c_str(), torch::CppFunction::makeFromBoxedFunction<PreferFakeKernel>());
}

}  // namespace dryrun::pytorch
