// Sites of Python callers: the interpreter's stack, and the model's module that is running.
#pragma once

#include <pybind11/pybind11.h>

namespace dryrun::python {

// Makes CurrentSite() describe Python, and adds the functions that configure it to `module`.
void BindSites(pybind11::module_& module);

}  // namespace dryrun::python
