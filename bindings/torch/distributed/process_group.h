// hccl, nccl and gloo for a dry run, behind torch.distributed's backend interface.
#pragma once

#include <pybind11/pybind11.h>

namespace dryrun::pytorch {

void BindProcessGroup(pybind11::module_& module);

}  // namespace dryrun::pytorch
