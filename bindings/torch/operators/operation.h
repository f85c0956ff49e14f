// Describes a call to the core, which knows no PyTorch.
#pragma once

#include <optional>
#include <string>

#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {

TensorSpec SpecOf(const at::Tensor& tensor);
TensorSpec SpecOf(const Layout& layout);
std::string DtypeName(c10::ScalarType dtype);
c10::ScalarType DtypeCalled(const std::string& name);

// With only the switches that every record can read.
Operation NewOperation(const std::string& name);
// All but its new results. `resized` has its arguments with each out= tensor in its final shape.
Operation Describe(const Call& call, c10::ArrayRef<c10::IValue> resized);

// Asks the card about an operator that makes a tensor and launches nothing. Throws its refusal.
ResultLayout CheckMemoryFormat(const std::string& name, c10::MemoryFormat format);

}  // namespace dryrun::pytorch
