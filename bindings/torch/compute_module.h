// Python's side of --compute: the switch, and the way to the references in dryrun.pytorch.
#pragma once

#include <pybind11/pybind11.h>

namespace dryrun::pytorch {

void BindComputing(pybind11::module_& module);

}  // namespace dryrun::pytorch
