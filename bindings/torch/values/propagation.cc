#include "bindings/torch/values/propagation.h"

#include <ATen/EmptyTensor.h>

#include "absl/strings/match.h"
#include "bindings/torch/runtime/generator.h"
#include "bindings/torch/values/computation.h"
#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"
#include "bindings/torch/values/sparse_masks.h"

namespace dryrun::pytorch {
namespace {

// Absent floats up to this size get filler when a mask or an index is made from them.
constexpr int64_t kLargestComparedFloats = 4096;

// Parts of the messages with which CPU kernels refuse values that stop a card too.
constexpr std::array kValueErrors = {"out of bounds",
                                     "out of range",
                                     "should be between 0 and 1",
                                     "probability tensor contains",
                                     "invalid multinomial distribution",
                                     "not in the valid range",
                                     "p_in >= 0"};

bool IsFloat(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

// Of everything the call reads. Absent inputs that are cheap to guess count as guessed.
Knowledge InputKnowledge(const Call& call) {
  const bool makes_floats = std::ranges::any_of(call.outputs, IsFloat);
  const int64_t largest_floats = makes_floats || call.op.guess == GuessRule::kChoice
                                     ? kLargestGuessedFloats
                                     : kLargestComparedFloats;
  Knowledge worst = call.op.is_random ? Knowledge::kGuessed : Knowledge::kExact;
  for (const Operand& operand : call.operands) {
    if (!operand.read) continue;
    const at::Tensor& tensor = *operand.tensor;
    Knowledge knowledge = KnowledgeOf(tensor);
    if (knowledge == Knowledge::kAbsent) {
      const int64_t limit = IsFloat(tensor) ? largest_floats : kLargestComparedFloats;
      if (operand.buffer == nullptr || StorageElements(tensor) > limit) return Knowledge::kAbsent;
      knowledge = Knowledge::kGuessed;
    }
    worst = std::max(worst, knowledge);
  }
  return worst;
}

// Runs the CPU kernel, and gives its outputs in the order of call.outputs.
std::vector<at::Tensor> RunOnHost(const Call& call,
                                  absl::FunctionRef<at::Tensor(const at::Tensor&, bool)> to_host) {
  std::vector<at::Tensor> written;
  const Operand* operand = call.operands.begin();
  torch::jit::Stack stack = HostArguments(call, [&](const at::Tensor& tensor) {
    at::Tensor on_host = to_host(tensor, operand->read);
    if (operand++->written) written.push_back(on_host);
    return on_host;
  });
  call.op.handle.callBoxed(stack);
  std::vector<at::Tensor> outputs;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (call.op.handle.schema().returns()[i].alias_info() != nullptr) continue;
    ForEachTensor(stack[i], [&outputs](const at::Tensor& tensor) {
      if (tensor.defined()) outputs.push_back(tensor);
    });
  }
  outputs.insert(outputs.end(), written.begin(), written.end());
  return outputs;
}

// A pointwise result of uniform tensors is uniform, so one element of it tells all.
bool ComputeUniform(const Call& call, Knowledge knowledge) {
  const auto is_uniform = [](const Operand& operand) {
    const at::Tensor& tensor = *operand.tensor;
    return !operand.read || UniformValue(tensor) || (tensor.numel() == 1 && IsSmall(tensor));
  };
  if (!call.op.pointwise || call.op.is_random || call.outputs.size() != 1 ||
      call.outputs[0].numel() <= 1 || !std::ranges::all_of(call.operands, is_uniform)) {
    return false;
  }
  const std::vector<at::Tensor> outputs = RunOnHost(call, [](const at::Tensor& tensor, bool read) {
    if (tensor.is_cpu()) return tensor;
    // Rank 0 would lower a tensor's say in the result's dtype.
    const Shape shape(tensor.dim() == 0 && read ? 0 : 1, 1);
    at::Tensor element = at::detail::empty_cpu(shape, tensor.scalar_type());
    if (!read) return element;
    const std::optional<c10::Scalar> value = UniformValue(tensor);
    return element.fill_(value ? *value : HostView(tensor).item());
  });
  StoreUniform(call.outputs[0], outputs[0].item(), knowledge);
  return true;
}

bool Compute(const Call& call, Knowledge knowledge) {
  if (ComputeUniform(call, knowledge)) return true;
  const auto is_small = [](const Operand& operand) { return IsSmall(*operand.tensor); };
  if (!std::ranges::all_of(call.outputs, IsSmall) ||
      !std::ranges::all_of(call.operands, is_small)) {
    return false;
  }
  const std::vector<at::Tensor> outputs = RunOnHost(call, [](const at::Tensor& tensor, bool read) {
    return read ? HostView(tensor)
                : at::Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type()));
  });
  if (outputs.size() != call.outputs.size()) return false;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].sizes() == call.outputs[i].sizes()) {
      Store(call.outputs[i], outputs[i], knowledge);
    } else {
      Forget(call.outputs[i]);
    }
  }
  return true;
}

void NoteHostFailure(const Operator& op, const c10::Error& error) {
  const absl::string_view message = error.what_without_backtrace();
  GetSimulator().AddNote("host_computation_failed", Severity::kCaveat,
                         c10::str("The host could not compute ", op.name,
                                  " from known values, so its result is unknown (",
                                  std::string(message.substr(0, message.find('\n'))), ")."));
}

// The table is absent, but a token id beyond it stops a real card all the same.
void CheckEmbeddingIndices(const Call& call) {
  const at::Tensor& indices = call.arguments[1].toTensor();
  if (KnowledgeOf(indices) != Knowledge::kExact || !IsSmall(indices) || indices.numel() == 0)
    return;
  const ContentsLock lock;
  const auto [lowest, highest] = HostView(indices).aminmax();
  const int64_t rows = call.arguments[0].toTensor().size(0);
  TORCH_CHECK_INDEX(lowest.item<int64_t>() >= 0 && highest.item<int64_t>() < rows,
                    "index out of range in embedding: the table has ", rows,
                    " rows, and the indices run from ", lowest.item<int64_t>(), " to ",
                    highest.item<int64_t>());
}

// Under --compute, the results that need no host copy.
bool ComputeWithoutCopies(const Call& call) {
  const auto is_blank = [](const at::Tensor& tensor) {
    const Buffer* buffer = BufferOf(tensor);
    return buffer != nullptr && buffer->contents.blank && buffer->contents.uniform;
  };
  // Causal attention makes its large mask this way at every call.
  if (call.op.name == "triu")
    return is_blank(*call.operands[0].tensor) && is_blank(call.outputs[0]);
  if (!call.op.runs_on_host || InputKnowledge(call) != Knowledge::kExact) return false;
  const ContentsLock lock;
  try {
    return ComputeUniform(call, Knowledge::kExact);
  } catch (const c10::Error&) {
    // The whole call fails in the same way, and is dealt with then.
    return false;
  }
}

void GuessOrForget(const Call& call) {
  if (CarryDensity(call)) return;
  if (call.op.guess != GuessRule::kNone && GuessOutputs(call)) return;
  for (const at::Tensor& output : call.outputs) Forget(output);
}

}  // namespace

bool IsAboutValues(const c10::Error& error) {
  const absl::string_view message = error.what_without_backtrace();
  const auto says = [message](const char* text) { return absl::StrContains(message, text); };
  return dynamic_cast<const c10::IndexError*>(&error) != nullptr ||
         dynamic_cast<const c10::LinAlgError*>(&error) != nullptr ||
         std::ranges::any_of(kValueErrors, says);
}

torch::jit::Stack HostArguments(const Call& call,
                                absl::FunctionRef<at::Tensor(const at::Tensor&)> to_host) {
  const c10::IValue* generator =
      call.op.is_random ? call.op.Find(call.arguments, "generator") : nullptr;
  torch::jit::Stack stack;
  for (const c10::IValue& argument : call.arguments) {
    if (&argument == generator) {
      stack.emplace_back(
          HostGeneratorFor(argument.toOptional<at::Generator>(), call.outputs[0].device().index()));
    } else if (argument.isDevice()) {
      stack.emplace_back(c10::Device(c10::kCPU));
    } else {
      stack.push_back(MapTensors(argument, to_host));
    }
  }
  return stack;
}

void SetOutputValues(const Call& call) {
  const Operator& op = call.op;
  if (op.is_fill) {
    const ContentsLock lock;
    StoreUniform(call.outputs[0], call.arguments.size() > 1 ? call.arguments[1].toScalar() : 0,
                 Knowledge::kExact);
    return;
  }
  if (op.is_embedding) CheckEmbeddingIndices(call);
  if (Computing()) {
    if (ComputeWithoutCopies(call)) return;
    if (CanCompute(call)) {
      if (!ComputeExactly(call)) GuessOrForget(call);
      return;
    }
  }
  const Knowledge knowledge = InputKnowledge(call);
  // A draw from guessed odds could end a sequence early.
  const bool draws_blindly = op.is_random && op.guess == GuessRule::kChoice &&
                             KnowledgeOf(*call.operands[0].tensor) != Knowledge::kExact;
  // Arithmetic on guesses can overflow where the real run would not.
  const bool checks_health =
      knowledge != Knowledge::kExact &&
      (op.guess == GuessRule::kOverflowCheck || op.guess == GuessRule::kNeverTrue);
  if (knowledge != Knowledge::kAbsent && op.runs_on_host && !draws_blindly && !checks_health &&
      !call.outputs.empty()) {
    const ContentsLock lock;
    try {
      if (Compute(call, knowledge)) return;
    } catch (const c10::Error& error) {
      // A guess may be what the kernel refused.
      if (knowledge == Knowledge::kExact) {
        if (IsAboutValues(error)) throw;
        NoteHostFailure(op, error);
      }
    }
  }
  GuessOrForget(call);
}

}  // namespace dryrun::pytorch
