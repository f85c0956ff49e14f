#include "simulator/roofline.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "absl/strings/match.h"
#include "simulator/profile.pb.h"

namespace dryrun {
namespace {

// The planning factors and fixed costs of Huawei's own model (Ascend/msmodeling), except that it
// takes 0.6 of the memory bandwidth, where a recorded 910B4 reaches 0.8.
constexpr double kComputeShare = 0.7;
constexpr double kMemoryShare = 0.8;
constexpr Seconds kMatrixKernelCost = 5e-6;
constexpr Seconds kVectorKernelCost = 2e-6;

bool IsOneOf(absl::string_view name, std::initializer_list<absl::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

double Elements(const TensorSpec& tensor) { return static_cast<double>(tensor.elements()); }

double Extent(const TensorSpec& tensor, int64_t dimension) {
  const bool exists = dimension >= 0 && dimension < std::ssize(tensor.shape);
  return exists ? static_cast<double>(tensor.shape[dimension]) : 0;
}

double TotalBytes(std::span<const TensorSpec> tensors) {
  double bytes = 0;
  for (const TensorSpec& tensor : tensors) bytes += static_cast<double>(tensor.bytes());
  return bytes;
}

bool IsBackward(const Operation& operation) {
  return absl::EndsWith(operation.name, "_backward") || absl::EndsWith(operation.name, "_grad");
}

// Every kernel's first input has the query's size, and its third the keys' length.
double AttentionMultiplyAdds(const Operation& operation) {
  if (operation.inputs.size() < 3) return 0;
  const auto laid_out = [&](const char* as) { return absl::StrContains(operation.attributes, as); };
  int64_t along = std::ssize(operation.inputs[2].shape) - 2;
  if (laid_out("BSH") || laid_out("BSND")) along = 1;
  if (laid_out("SBH") || laid_out("TND")) along = 0;
  // Two products forward; backward recomputes one and makes four gradients.
  const double products = IsBackward(operation) ? 5 : 2;
  return products * Elements(operation.inputs[0]) * Extent(operation.inputs[2], along) /
         (operation.causal ? 2 : 1);
}

double ConvolutionMultiplyAdds(const TensorSpec& output, const TensorSpec& weight) {
  return weight.elements() == 0 ? 0 : Elements(output) * Elements(weight) / Extent(weight, 0);
}

// Only what the matrix units do counts; other operators are bound by memory.
double MultiplyAdds(const Operation& operation) {
  const auto& [name, inputs, outputs] =
      std::tie(operation.name, operation.inputs, operation.outputs);
  if (inputs.size() < 2 || outputs.empty()) return 0;
  if (absl::StrContains(name, "attention")) return AttentionMultiplyAdds(operation);
  if (name == "convolution") return ConvolutionMultiplyAdds(outputs[0], inputs[1]);
  if (name == "convolution_backward" && inputs.size() > 2) {
    // One product for each of the two gradients that is wanted; the bias's is a sum.
    const auto wanted = std::ranges::count_if(
        outputs, [](const TensorSpec& output) { return output.shape.size() > 1; });
    return static_cast<double>(wanted) * ConvolutionMultiplyAdds(inputs[0], inputs[2]);
  }
  const bool adds = absl::StrContains(name, "addmm") || absl::StrContains(name, "addbmm");
  if (!adds && !absl::EndsWith(name, "mm") && !absl::EndsWith(name, "matmul")) return 0;
  const TensorSpec& left = inputs[adds ? 1 : 0];
  return Elements(outputs[0]) * Extent(left, std::ssize(left.shape) - 1);
}

// An in-place operator lists what it writes among its inputs only.
double BytesMoved(const Operation& operation) {
  const std::string& name = operation.name;
  const std::span<const TensorSpec> inputs = operation.inputs;
  const double read = TotalBytes(inputs);
  const double written = TotalBytes(operation.outputs);
  if (IsOneOf(name, {"embedding", "gather", "index", "index_select", "nll_loss_forward"})) {
    return 2 * written;
  }
  const bool only_overwrites = IsOneOf(name, {"_foreach_copy_", "_foreach_zero_", "bernoulli_",
                                              "copy_", "fill_", "normal_", "uniform_", "zero_"});
  if (!absl::EndsWith(name, "_") || only_overwrites || inputs.empty()) return read + written;
  // A fused optimizer rewrites three of its four lists: all but the gradients.
  if (absl::StartsWith(name, "_fused_")) return read * 7 / 4;
  if (!absl::StartsWith(name, "_foreach_")) return read + TotalBytes(inputs.first(1));
  // Its lists follow one another and repeat the same shapes.
  for (const size_t lists : {3, 2}) {
    const size_t length = inputs.size() / lists;
    const bool repeats =
        inputs.size() % lists == 0 &&
        std::ranges::equal(inputs.first(inputs.size() - length), inputs.subspan(length), {},
                           &TensorSpec::shape, &TensorSpec::shape);
    if (repeats) return read + TotalBytes(inputs.first(length));
  }
  return 2 * read;
}

}  // namespace

Seconds KernelSeconds(const Card& card, const Operation& operation) {
  const Performance& speed = card.profile().performance();
  const Seconds moving =
      BytesMoved(operation) / (kMemoryShare * speed.memory_terabytes_per_second() * 1e12);
  const double multiply_adds = MultiplyAdds(operation);
  if (multiply_adds == 0) return kVectorKernelCost + moving;
  const bool half = operation.inputs[0].element_bytes <= 2;
  const double tflops = half ? speed.half_tflops() : speed.float_tflops();
  return kMatrixKernelCost + std::max(moving, 2 * multiply_adds / (kComputeShare * tflops * 1e12));
}

}  // namespace dryrun
