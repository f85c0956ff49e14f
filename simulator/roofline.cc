#include "simulator/roofline.h"

#include <algorithm>
#include <cmath>

#include "simulator/operators/rules.h"

namespace dryrun {
namespace {

const Speeds::Matrix& SpeedsOf(OperatorRecord::Cost cost, const Speeds& speeds) {
  if (cost == OperatorRecord::ATTENTION) return speeds.attention();
  if (cost == OperatorRecord::INFERENCE_ATTENTION) return speeds.inference_attention();
  return cost == OperatorRecord::CONVOLUTION ? speeds.convolution() : speeds.product();
}

const TensorSpec& ResultOf(const Operation& operation) {
  for (const TensorSpec& output : operation.outputs) {
    if (output.element_bytes > 0 && output.elements() > 0) return output;
  }
  const auto written = std::ranges::find_if(operation.inputs, &TensorSpec::written);
  return written == operation.inputs.end() ? operation.inputs[0] : *written;
}

Seconds VectorSeconds(const RecordedCall& call, double bytes) {
  const Performance& peaks = call.profile.performance();
  const Speeds::Vector& speeds = peaks.speeds().vector();
  const auto at_core_rate = [&](double gigabytes_per_second) {
    const double rate = call.profile.cores() * gigabytes_per_second * 1e9;
    return rate > 0 ? bytes / rate : 0;
  };
  const Seconds from_memory =
      bytes / (speeds.memory_share() * peaks.memory_terabytes_per_second() * 1e12);
  const double missed = 1 / (1 + std::pow(1e6 * speeds.cached_megabytes() / (bytes + 1), 2));
  Seconds work =
      missed * from_memory + (1 - missed) * at_core_rate(speeds.core_gigabytes_per_second());
  if (const auto slower = speeds.slower().find(call.operation.name);
      slower != speeds.slower().end()) {
    work = std::max(work, at_core_rate(slower->second));
  }
  return 1e-6 * speeds.microseconds() + work;
}

Seconds MatrixSeconds(const RecordedCall& call, const Kernel& kernel, double tflops) {
  const Performance& peaks = call.profile.performance();
  const Speeds::Matrix& speeds = SpeedsOf(call.record.cost(), peaks.speeds());
  const TensorSpec& result = ResultOf(call.operation);
  const auto elements = static_cast<double>(std::max<int64_t>(result.elements(), 1));
  const auto columns =
      static_cast<double>(result.shape.empty() ? 1 : std::max<int64_t>(result.shape.back(), 1));
  const double tile = std::max(speeds.tile(), 1.0);
  const auto padded = [tile](double side) { return std::ceil(side / tile) * tile; };
  const double width =
      padded(elements / columns) * padded(columns) + speeds.spare_elements() * call.profile.cores();
  const double depth = kernel.multiply_adds / elements + speeds.spare_depth();
  const Seconds computing = 2 * width * depth / (speeds.compute_share() * tflops * 1e12);
  const Seconds moving =
      kernel.bytes_moved / (speeds.memory_share() * peaks.memory_terabytes_per_second() * 1e12);
  // The two overlap, but not wholly.
  return 1e-6 * speeds.microseconds() + std::cbrt(std::pow(computing, 3) + std::pow(moving, 3));
}

void TimeMatrixKernel(const RecordedCall& call, Kernel& kernel) {
  const Performance& peaks = call.profile.performance();
  const int bytes = call.operation.inputs[0].element_bytes;
  const double tflops = bytes > 2    ? peaks.float_tflops()
                        : bytes == 2 ? peaks.half_tflops()
                                     : 2 * peaks.half_tflops();
  kernel.duration = MatrixSeconds(call, kernel, tflops);
  kernel.is_convolution = call.record.cost() == OperatorRecord::CONVOLUTION;
  // TF32 and Ascend's HF32 came with bfloat16, and run at half its rate.
  if (bytes != 4 || !call.profile.bfloat16()) return;
  const Seconds reduced = MatrixSeconds(call, kernel, std::max(tflops, peaks.half_tflops() / 2));
  if (call.profile.device_type() == "cuda") {
    kernel.tf32_duration = reduced;
  } else if (kernel.is_convolution) {
    // By default, torch_npu allows it for these alone.
    kernel.duration = reduced;
  }
}

}  // namespace

void EstimateDuration(RecordedCall& call, Kernel& kernel) {
  const auto amount = [&call](const std::string& text) {
    return std::max(0.0, AsNumber(call.Evaluate(text)));
  };
  kernel.bytes_moved = amount(call.record.bytes_moved());
  if (call.Applies("is_paged")) kernel.tensor_bytes = static_cast<Bytes>(kernel.bytes_moved);
  kernel.duration = VectorSeconds(call, kernel.bytes_moved);
  if (call.record.cost() != OperatorRecord::MEMORY && !call.operation.inputs.empty()) {
    kernel.multiply_adds = amount(call.record.multiply_adds());
    TimeMatrixKernel(call, kernel);
  }
  for (const Timing& time : call.behaviour.time()) {
    if (!call.Applies(time.when())) continue;
    kernel.duration = amount(time.seconds());
    kernel.tf32_duration = 0;
  }
  const std::vector<TensorSpec>& inputs = call.operation.inputs;
  if (call.operation.name == "embedding" && inputs.size() > 1 && !inputs[0].shape.empty()) {
    kernel.lookup = {.table_rows = inputs[0].shape[0],
                     .tokens = inputs[1].elements(),
                     .table_width = inputs[0].shape.back()};
  }
}

Seconds KernelSeconds(const Card& card, const Operation& operation) {
  return card.Prepare(operation)->duration;
}

Seconds CopySeconds(const Card& card, Bytes bytes) {
  const double speed = card.profile().interconnect().host_gigabytes_per_second();
  return speed > 0 ? static_cast<double>(bytes) / (speed * 1e9) : 0;
}

}  // namespace dryrun
