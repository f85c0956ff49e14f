// Real values for a call, under --compute: from its CPU kernel, or else from a reference in Python.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {

struct References {
  // Replaces the host arguments in the stack with the results. Returns why it cannot, or nothing.
  std::function<std::string(const Operator&, torch::jit::Stack&, c10::DeviceIndex)> run;
  // The aten operators whose CPU kernel is passed over: always, and for 16-bit floats.
  std::vector<std::string> preferred;
  std::vector<std::string> preferred_for_halves;
};

void SetReferences(References references);

// Whether all that the call reads is exact, and all that it touches fits on the host.
bool CanCompute(const Call& call);
// Requires CanCompute. False if nothing can compute the operator, which is then reported.
bool ComputeExactly(const Call& call);

// A call whose tensors are the host copies themselves, so that it can be run again and again.
class HostCall {
 public:
  // Requires CanCompute.
  explicit HostCall(const Call& call);

  // As ComputeExactly.
  bool Run() const;

 private:
  Operator op_;
  c10::DeviceIndex device_;
  torch::jit::Stack arguments_;
  torch::jit::Stack results_;
};

}  // namespace dryrun::pytorch
