// A router marks a few experts for each token in a mask that may be too large to keep. Taking it as
// all true would send every token to every expert, so it keeps the share of its marks.
#pragma once

#include <optional>

#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {

// The share of a mask's elements that are set, if its values or its origin tell.
std::optional<double> DensityOf(const at::Tensor& mask);

// Records a write of evenly spread marks.
void StoreDensity(const at::Tensor& mask, double density);

// Sets the result of a call that makes, copies or adds up such a mask. False for any other call.
bool CarryDensity(const Call& call);

}  // namespace dryrun::pytorch
