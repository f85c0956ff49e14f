// Operators whose output shapes depend on values, so that the host must read to learn them. Small
// inputs are computed. For large ones the guess is the largest possible output.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include "absl/strings/match.h"
#include "bindings/torch/values/contents.h"
#include "bindings/torch/values/host_reads.h"
#include "bindings/torch/values/propagation.h"
#include "bindings/torch/values/sparse_masks.h"

namespace dryrun::pytorch {
namespace {

using torch::jit::Stack;

bool IsMask(const at::Tensor& index) {
  return index.defined() &&
         (index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte);
}

// Meta tensors in the place of the results.
std::vector<at::Tensor> LargestResults(const Call& call) {
  const at::Tensor& input = *call.operands[0].tensor;
  const auto shaped = [](c10::IntArrayRef sizes, c10::ScalarType dtype = c10::kLong) {
    return at::Tensor(at::detail::empty_meta(sizes, dtype));
  };
  const std::string& name = call.op.name;
  const std::optional<c10::Scalar> uniform = UniformValue(input);
  const auto marked = [](const at::Tensor& mask, int64_t elements) -> int64_t {
    return std::llround(DensityOf(mask).value_or(1) * static_cast<double>(elements));
  };
  if (name == "nonzero") return {shaped({marked(input, input.numel()), input.dim()})};
  if (name == "repeat_interleave") {
    return {shaped({input.numel() * (uniform ? uniform->toLong() : 1)}, input.scalar_type())};
  }
  if (name == "nms") return {shaped({input.size(0)})};
  if (name == "masked_select") {
    const at::Tensor& mask = *call.operands[1].tensor;
    const auto both = at::infer_size(input.sizes(), mask.sizes());
    return {shaped({marked(mask, ElementCount(both))}, input.scalar_type())};
  }
  if (name == "bincount") {
    const bool weighted = call.operands.size() > 1;
    return {shaped({std::max<int64_t>(call.arguments[2].toInt(), 2)},
                   weighted ? call.operands[1].tensor->scalar_type() : c10::kLong)};
  }
  TORCH_CHECK_NOT_IMPLEMENTED(absl::StrContains(name, "unique"), "dryrun cannot simulate ",
                              call.op.handle.operator_name(),
                              " on large tensors: its output shapes depend on their values");
  const c10::IValue* dim = call.op.Find(call.arguments, "dim");
  const bool along_dim = dim != nullptr && !dim->isNone();
  const int64_t count = along_dim ? input.size(dim->toInt()) : input.numel();
  const auto wanted = [&call](const char* flag) {
    const c10::IValue* value = call.op.Find(call.arguments, flag);
    return value != nullptr && value->toBool();
  };
  std::vector<at::Tensor> results = {
      along_dim ? shaped(input.sizes(), input.scalar_type()) : shaped({count}, input.scalar_type()),
      wanted("return_inverse") && !along_dim ? shaped(input.sizes())
                                             : shaped({wanted("return_inverse") ? count : 0}),
      shaped({wanted("return_counts") ? count : 0})};
  results.resize(call.op.handle.schema().returns().size());
  return results;
}

}  // namespace

void ReadShapes(const Operator& op, Stack& stack) {
  const size_t count = op.handle.schema().arguments().size();
  Call call{op, torch::jit::last(stack, count)};
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& argument : call.arguments) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    call.operands.push_back({&argument.toTensor()});
    inputs.push_back(argument.toTensor());
  }
  const Context context = CurrentContext(inputs[0].device().index());
  // Guessed boxes would overlap, and too few of them would survive.
  const auto is_exact = [](const at::Tensor& input) {
    return KnowledgeOf(input) == Knowledge::kExact;
  };
  const bool computed = std::ranges::all_of(inputs, IsSmall) &&
                        (op.name != "nms" || std::ranges::all_of(inputs, is_exact));
  Knowledge knowledge = Knowledge::kExact;
  std::vector<at::Tensor> results;
  if (computed) {
    const ContentsLock lock;
    Stack on_host = HostArguments(call, HostView);
    op.handle.callBoxed(on_host);
    for (const c10::IValue& result : on_host) results.push_back(result.toTensor());
    for (const at::Tensor& input : inputs) knowledge = std::max(knowledge, KnowledgeOf(input));
  } else {
    results = LargestResults(call);
    // A shape that only a mask decides is as well known as the mask.
    const bool follows = op.name == "nonzero" || op.name == "masked_select";
    knowledge =
        follows ? std::min(KnowledgeOf(inputs.back()), Knowledge::kGuessed) : Knowledge::kGuessed;
  }
  for (const at::Tensor& result : results) {
    const at::Tensor& output = call.outputs.emplace_back(NewTensor(Layout::Like(result), context));
    const ContentsLock lock;
    computed ? Store(output, result, knowledge) : Forget(output);
  }
  LaunchWithoutRecipe(op.name, inputs, call.outputs);
  RecordRead(inputs[0], op.name, knowledge != Knowledge::kExact,
             [&results] { return c10::str("<shape ", results[0].sizes(), ">"); });
  torch::jit::drop(stack, count);
  for (at::Tensor& output : call.outputs) stack.emplace_back(std::move(output));
}

namespace {

// As on a card, each mask becomes the coordinates of its true elements.
void Index(const Operator& op, Stack& stack) {
  c10::IValue& given = stack.back();
  const at::Tensor& self = stack[stack.size() - 2].toTensor();
  c10::List<std::optional<at::Tensor>> indices;
  bool has_mask = false;
  for (const c10::IValue& entry : given.toListRef()) {
    if (entry.isNone() || !IsMask(entry.toTensor())) {
      indices.push_back(entry.toOptional<at::Tensor>());
      continue;
    }
    has_mask = true;
    const at::Tensor& mask = entry.toTensor();
    const size_t first = indices.size();
    TORCH_CHECK_INDEX(first + mask.dim() <= self.sizes().size() &&
                          self.sizes().slice(first, mask.dim()) == mask.sizes(),
                      "The shape of the mask ", mask.sizes(),
                      " does not match the shape of the indexed tensor ", self.sizes(),
                      " at index ", first);
    const PlainDispatch plain;
    for (const at::Tensor& coordinate : mask.nonzero().unbind(1)) indices.push_back(coordinate);
  }
  if (has_mask) given = indices;
  Execute(op, stack);
}

// Ascend has a kernel for it, where CUDA indexes with the mask.
void MaskedSelect(const Operator& op, Stack& stack) {
  const at::Tensor self = stack[stack.size() - 2].toTensor();
  const at::Tensor mask = stack.back().toTensor();
  TORCH_CHECK(mask.scalar_type() == c10::kBool, "masked_select: expected BoolTensor for mask");
  TORCH_CHECK(self.device() == mask.device(),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              self.device(), " and ", mask.device(), "!");
  if (!GetBackend().is_cuda()) return ReadShapes(op, stack);
  const PlainDispatch plain;
  std::vector<int64_t> shape = at::infer_size(self.sizes(), mask.sizes());
  if (shape.empty()) shape = {1};
  torch::jit::drop(stack, 2);
  stack.emplace_back(
      self.expand(shape).index(c10::List<std::optional<at::Tensor>>({mask.expand(shape)})));
}

// The given size spares the read.
void RepeatInterleave(const Operator& op, Stack& stack) {
  stack.back().isNone() ? ReadShapes(op, stack) : Execute(op, stack);
}

// Runs the functional form, and copies its result to the out= tensor.
void ThroughFunctional(const Operator& op, Stack& stack) {
  const at::Tensor out = torch::jit::pop(stack).toTensor();
  const PlainDispatch plain;
  FindOperator("aten::" + op.name).callBoxed(stack);
  const at::Tensor result = torch::jit::pop(stack).toTensor();
  stack.emplace_back(out.resize_(result.sizes()).copy_(result));
}

// The lengths set the shape of the saved probabilities, so the host reads them.
void CtcLossOfTensorLengths(const Operator& op, Stack& stack) {
  const c10::FunctionSchema& schema = op.handle.schema();
  for (const char* name : {"input_lengths", "target_lengths"}) {
    const size_t first = stack.size() - schema.arguments().size();
    c10::IValue& lengths = stack[first + schema.argumentIndexWithName(name).value()];
    const at::Tensor values = lengths.toTensor().to(c10::kCPU, c10::kLong).contiguous();
    const auto* data = static_cast<const int64_t*>(values.const_data_ptr());
    lengths = std::vector<int64_t>(data, data + values.numel());
  }
  const PlainDispatch plain;
  FindOperator("aten::" + op.name).callBoxed(stack);
}

}  // namespace

void InstallDataDependentShapes() {
  torch::Library& aten = Kernels("aten", GetBackend().key);
  for (const char* name : {"nonzero", "bincount", "_unique", "_unique2", "unique_dim",
                           "unique_consecutive", "unique_dim_consecutive"}) {
    aten.impl(name, BoxedKernel(ReadShapes));
  }
  aten.impl("index.Tensor", BoxedKernel(Index));
  aten.impl("masked_select", BoxedKernel(MaskedSelect));
  aten.impl("repeat_interleave.Tensor", BoxedKernel(RepeatInterleave));
  aten.impl("_ctc_loss.Tensor", BoxedKernel(CtcLossOfTensorLengths));
  aten.impl("_ctc_loss_backward.Tensor", BoxedKernel(CtcLossOfTensorLengths));
  aten.impl("nonzero.out", BoxedKernel(ThroughFunctional));
  aten.impl("masked_select.out", BoxedKernel(ThroughFunctional));
}

}  // namespace dryrun::pytorch
