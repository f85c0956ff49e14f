// The allocator's counters for torch.npu and torch.cuda, in the form of their memory_stats.
#pragma once

#include <pybind11/pybind11.h>

namespace dryrun::pytorch {

void BindMemoryStats(pybind11::module_& module);

}  // namespace dryrun::pytorch
