// Asks a card about one call, with no framework and no launch.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "simulator/simulator.h"

namespace dryrun::python {

// A tensor is a dict of shape, dtype and perhaps strides. Those among `arguments` are the inputs.
// Gives a dict of workspace, evidence, seconds, issues and rule_error.
pybind11::dict PrepareKernel(const Simulator& simulator, const std::string& name,
                             const pybind11::dict& arguments, const pybind11::list& outputs);

// Of a collective among `ranks`, by torch.distributed's name for it.
double TimeCollective(const Simulator& simulator, const std::string& name, Bytes bytes,
                      const std::vector<int>& ranks);

}  // namespace dryrun::python
