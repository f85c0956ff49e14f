#include "bindings/torch/values/computation.h"

#include <c10/core/InferenceMode.h>

#include "bindings/torch/host/lazy_pages.h"
#include "bindings/torch/runtime/generator.h"
#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"
#include "bindings/torch/values/propagation.h"

namespace dryrun::pytorch {
namespace {

using torch::jit::Stack;

References& GetReferences() {
  static auto* const references = new References;
  return *references;
}

// References use autograd, which takes no tensor that was made in inference mode.
struct HostWork {
  c10::InferenceMode no_inference{false};
  c10::AutoGradMode no_gradients{false};
  PlainDispatch plain;
  OrdinaryHostMemory memory;
};

bool IsAten(const Operator& op) { return op.handle.schema().name().starts_with("aten::"); }

c10::DeviceIndex DeviceOf(const Call& call) {
  return call.outputs.empty() ? Resolve(-1) : call.outputs[0].device().index();
}

Stack HostViews(c10::ArrayRef<c10::IValue> values) {
  const ContentsLock lock;
  Stack views;
  views.reserve(values.size());
  for (const c10::IValue& value : values) views.push_back(MapTensors(value, HostView));
  return views;
}

bool IsOneRow(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().dim() > 1 && value.toTensor().size(-2) == 1;
}

bool PrefersReference(const Operator& op, const Stack& arguments) {
  const References& references = GetReferences();
  if (!op.runs_on_host || std::ranges::count(references.preferred, op.name) > 0) return true;
  if (arguments.empty() || !arguments[0].isTensor()) return false;
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  // Widening a matrix costs more than multiplying one row by it.
  const bool is_slow =
      dtype == c10::kHalf || (dtype == c10::kBFloat16 && std::ranges::none_of(arguments, IsOneRow));
  return is_slow && std::ranges::count(references.preferred_for_halves, op.name) > 0;
}

void ReportNoReference(const Operator& op, const std::string& reason) {
  ReportUncomputed("no_reference", c10::str("the host cannot compute ", op.name), reason);
}

// No lock is held meanwhile, because a reference needs the GIL.
std::optional<Stack> RunKernel(const Operator& op, Stack arguments, c10::DeviceIndex device) {
  const c10::IValue* generator = op.is_random ? op.Find(arguments, "generator") : nullptr;
  for (c10::IValue& argument : arguments) {
    if (&argument == generator || argument.isGenerator()) {
      argument = HostGeneratorFor(argument.toOptional<at::Generator>(), device);
    } else if (argument.isDevice()) {
      argument = c10::Device(c10::kCPU);
    }
  }
  if (!PrefersReference(op, arguments)) {
    try {
      Stack stack = arguments;
      op.handle.callBoxed(stack);
      return stack;
    } catch (const c10::Error& error) {
      if (IsAboutValues(error) || op.name == "_assert_async") throw;
      // It may have updated some of its tensors already.
      if (op.is_foreach && op.written != 0) {
        ReportNoReference(op, error.what_without_backtrace());
        return std::nullopt;
      }
    }
  }
  const std::string failure = GetReferences().run(op, arguments, device);
  if (failure.empty()) return arguments;
  ReportNoReference(op, failure);
  return std::nullopt;
}

// Gives `keep` each new tensor of `wanted` with its values, or with None where a reference leaves
// them unknown. False if the two do not match.
bool PairResults(const Operator& op, c10::ArrayRef<c10::IValue> wanted, const Stack& computed,
                 absl::FunctionRef<void(const at::Tensor&, const c10::IValue&)> keep) {
  const auto elements = [](const c10::IValue& value) {
    return value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value);
  };
  bool matches = wanted.size() == computed.size();
  for (size_t i = 0; matches && i < wanted.size(); ++i) {
    if (op.handle.schema().returns()[i].alias_info() != nullptr) continue;
    const c10::ArrayRef<c10::IValue> tensors = elements(wanted[i]);
    const c10::ArrayRef<c10::IValue> values = elements(computed[i]);
    for (size_t j = 0; matches && j < tensors.size(); ++j) {
      if (!tensors[j].isTensor()) continue;
      const at::Tensor& tensor = tensors[j].toTensor();
      if (!tensor.defined() || tensor.numel() == 0) continue;
      if (j >= values.size() || !values[j].isTensor()) {
        keep(tensor, c10::IValue());
        continue;
      }
      const at::Tensor& found = values[j].toTensor();
      // What the CPU's forward kernel does not save, its backward kernel does not read.
      if (!found.defined() || (i > 0 && found.numel() == 0)) continue;
      matches = found.numel() == tensor.numel();
      if (!matches) break;
      if (found.sizes() == tensor.sizes()) {
        keep(tensor, values[j]);
      } else {
        keep(tensor, found.reshape(tensor.sizes()));
      }
    }
  }
  if (!matches) ReportNoReference(op, "Its results have other shapes there.");
  return matches;
}

}  // namespace

void SetReferences(References references) { GetReferences() = std::move(references); }

bool CanCompute(const Call& call) {
  const auto is_ready = [&call](const Operand& operand) {
    // Fused optimizers read what they are given as out=.
    const bool is_read = operand.read || !IsAten(call.op);
    return (!is_read || KnowledgeOf(*operand.tensor) == Knowledge::kExact) &&
           IsSmall(*operand.tensor);
  };
  return std::ranges::all_of(call.operands, is_ready) && std::ranges::all_of(call.outputs, IsSmall);
}

bool ComputeExactly(const Call& call) {
  const HostWork work;
  const std::optional<Stack> computed =
      RunKernel(call.op, HostViews(call.arguments), DeviceOf(call));
  if (!computed) return false;
  const ContentsLock lock;
  for (const Operand& operand : call.operands) {
    if (operand.written) Store(*operand.tensor, HostView(*operand.tensor), Knowledge::kExact);
  }
  return PairResults(call.op, call.results, *computed,
                     [](const at::Tensor& tensor, const c10::IValue& values) {
                       values.isNone() ? Forget(tensor) : TakeValues(tensor, values.toTensor());
                     });
}

HostCall::HostCall(const Call& call) : op_(call.op), device_(DeviceOf(call)) {
  const HostWork work;
  results_ = HostViews(call.results);
  const ContentsLock lock;
  for (const c10::IValue& argument : call.arguments) {
    arguments_.push_back(MapTensors(argument, [](const at::Tensor& tensor) {
      // A capture takes a host scalar's value, and does not look at it again.
      const bool may_change = !OnCard(tensor) && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return may_change ? tensor.clone() : HostView(tensor);
    }));
  }
}

bool HostCall::Run() const {
  const HostWork work;
  const std::optional<Stack> computed = RunKernel(op_, arguments_, device_);
  bool all_known = true;
  const auto keep = [&all_known](const at::Tensor& copy, const c10::IValue& values) {
    all_known = all_known && !values.isNone();
    if (all_known) copy.copy_(values.toTensor());
  };
  return computed && PairResults(op_, results_, *computed, keep) && all_known;
}

}  // namespace dryrun::pytorch
