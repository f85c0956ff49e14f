// Autograd for torch_npu's fused operators, declared as data so that it runs no Python.
#pragma once

#include <string>
#include <vector>

namespace dryrun::pytorch {

// As in simulator/operator.proto.
struct Derivative {
  std::string backward_operator;
  std::vector<std::string> gradients;
  std::vector<std::string> outputs;
  std::vector<std::string> output_gradients;
};

// Routes an operator of the npu namespace to the virtual card.
void InstallFusedOperator(const std::string& qualified_name);
void InstallDerivative(const std::string& qualified_name, const Derivative& derivative);

}  // namespace dryrun::pytorch
