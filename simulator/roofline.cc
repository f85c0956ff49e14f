#include "simulator/roofline.h"

#include <algorithm>

#include "simulator/operators/rules.h"

namespace dryrun {
namespace {

// The planning factors and fixed costs of Huawei's own model (Ascend/msmodeling), except that it
// takes 0.6 of the memory bandwidth, where a recorded 910B4 reaches 0.8.
constexpr double kComputeShare = 0.7;
constexpr double kMemoryShare = 0.8;
constexpr Seconds kMatrixKernelCost = 5e-6;
constexpr Seconds kVectorKernelCost = 2e-6;

}  // namespace

void EstimateDuration(RecordedCall& call, Kernel& kernel) {
  const auto amount = [&call](const std::string& text) {
    return std::max(0.0, AsNumber(call.Evaluate(text)));
  };
  const Performance& speed = call.profile.performance();
  const Seconds moving = amount(call.record.bytes_moved()) /
                         (kMemoryShare * speed.memory_terabytes_per_second() * 1e12);
  kernel.duration = kVectorKernelCost + moving;
  if (call.record.cost() != OperatorRecord::MEMORY && !call.operation.inputs.empty()) {
    const bool half = call.operation.inputs[0].element_bytes <= 2;
    const double rate = kComputeShare * (half ? speed.half_tflops() : speed.float_tflops()) * 1e12;
    kernel.duration =
        kMatrixKernelCost + std::max(moving, 2 * amount(call.record.multiply_adds()) / rate);
  }
  for (const Timing& time : call.behaviour.time()) {
    if (call.Applies(time.when())) kernel.duration = amount(time.seconds());
  }
}

Seconds KernelSeconds(const Card& card, const Operation& operation) {
  return card.Prepare(operation)->duration;
}

}  // namespace dryrun
