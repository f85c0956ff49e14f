// Host tensors that hold a sharding library's offloaded state. They are counted and never filled.
//
// A large floating-point host tensor becomes offloaded when such a library copies into it from the
// card, or when it is computed from an offloaded one. From then on operators on it only work out
// shapes. Whoever reads its memory all the same finds filler.
#pragma once

#include "bindings/torch/prelude.h"

namespace dryrun::pytorch {

// Whether FSDP or DeepSpeed itself, and not the model under it, made the call.
bool IsFromShardingLibrary(StackId stack);

// Until StopOffloading. The first call puts a check in front of every host kernel, for good.
void StartOffloading();
void StopOffloading();

// Does nothing to a tensor that is small, or is not on the host.
void Offload(const at::Tensor& tensor);

// Stands in for the operator if it involves an offloaded tensor, and says whether it did.
bool RunOffloaded(const c10::OperatorHandle& handle, torch::jit::Stack& stack);

}  // namespace dryrun::pytorch
