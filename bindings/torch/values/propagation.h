// What an operator's outputs contain: computed on the host if small, else guessed or absent.
#pragma once

#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {

void SetOutputValues(const Call& call);

// Applies call.op.guess to a call that cannot be computed. False if the rule has nothing to say.
bool GuessOutputs(const Call& call);

// Whether a CPU kernel refused the values themselves, as a card's would. Any other failure may be
// the host's own limit, such as a dtype that it has no kernel for.
bool IsAboutValues(const c10::Error& error);

// The call's arguments for its CPU kernel, with tensors replaced by `to_host`.
torch::jit::Stack HostArguments(const Call& call,
                                absl::FunctionRef<at::Tensor(const at::Tensor&)> to_host);

}  // namespace dryrun::pytorch
