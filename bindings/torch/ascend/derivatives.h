// Autograd for torch_npu's fused operators, declared as data so that it runs no Python.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace dryrun::pytorch {

struct Derivative {
  // Its first tensor argument that is not otherwise supplied gets the gradient of output 0. Any
  // other takes the forward argument of the same name, which is then saved. One called
  // x_size takes the shape of x.
  std::string backward_operator;
  // The forward arguments whose gradients it returns, in order.
  std::vector<std::string> gradients;
  // Backward arguments that are forward outputs, and so are saved too.
  std::map<std::string, int> outputs;
};

// Routes an operator of the npu namespace to the virtual card.
void InstallFusedOperator(const std::string& qualified_name);
void InstallDerivative(const std::string& qualified_name, const Derivative& derivative);

}  // namespace dryrun::pytorch
