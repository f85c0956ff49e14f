// What the release of PyTorch decides about memory, where a profile describes the card.
#pragma once

#include <string>
#include <vector>

namespace dryrun {

struct ReleaseTraits {
  // Otherwise each product takes cuBLAS's workspace and gives it back, unless
  // TORCH_CUBLAS_WORKSPACE_CACHE=1.
  bool keeps_blas_workspace = true;
  // Whether PYTORCH_ALLOC_CONF is read, besides the card's own variable.
  bool reads_common_allocator_variable = true;
  // Allocator settings that the profile lists and this release refuses.
  std::vector<std::string> unknown_allocator_keys;
};

}  // namespace dryrun
