// Every way in which the host comes to see a virtual tensor's values.
#pragma once

#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {

// Does the copy and returns true, if one side is on the host.
bool CopyBetweenHostAndCard(const at::Tensor& to, const at::Tensor& from, bool non_blocking);

// Waits for the card and logs the read. `value` spells what the host was given, as Python would.
void RecordRead(const at::Tensor& source, absl::string_view operation, bool guessed,
                absl::FunctionRef<std::string()> value);

// The kernel of an operator whose output shapes depend on its inputs' values.
void ReadShapes(const Operator& op, torch::jit::Stack& stack);

void InstallDataDependentShapes();

}  // namespace dryrun::pytorch
