// dryrun._core.VirtualCann: what the MindSpore adapter needs of the virtual CANN.
#pragma once

#include <pybind11/pybind11.h>

namespace dryrun::python {

void BindVirtualCann(pybind11::module_& module);

}  // namespace dryrun::python
