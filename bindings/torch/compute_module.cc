#include "bindings/torch/compute_module.h"

#include <pybind11/complex.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/torch/runtime/generator.h"
#include "bindings/torch/values/computation.h"
#include "bindings/torch/values/compute_mode.h"

namespace dryrun::pytorch {
namespace {

// Dtypes, layouts and memory formats stay numbers.
py::object ArgumentToPython(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::cast(value.toBool());
  if (value.isInt()) return py::cast(value.toInt());
  if (value.isDouble()) return py::cast(value.toDouble());
  if (value.isComplexDouble()) return py::cast(std::complex<double>(value.toComplexDouble()));
  if (value.isString()) return py::cast(value.toStringRef());
  if (value.isGenerator()) return py::cast(value.toGenerator());
  if (value.isDevice()) return py::cast(value.toDevice());
  if (!value.isList()) return py::none();
  py::list list;
  for (const c10::IValue& element : value.toListRef()) list.append(ArgumentToPython(element));
  return list;
}

// Only tensors matter: the other results come from the Meta kernel.
c10::IValue ResultFromPython(py::handle value) {
  if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
  if (!py::isinstance<py::list>(value) && !py::isinstance<py::tuple>(value)) return {};
  c10::impl::GenericList list(c10::AnyType::get());
  for (const py::handle element : value) list.push_back(ResultFromPython(element));
  return list;
}

std::string RunReference(py::handle function, const Operator& op, torch::jit::Stack& stack,
                         c10::DeviceIndex device) {
  const c10::impl::ForceDispatchKeyGuard with_autograd(c10::default_included_set,
                                                       c10::default_excluded_set);
  const py::gil_scoped_acquire gil;
  py::list arguments;
  for (const c10::IValue& argument : stack) arguments.append(ArgumentToPython(argument));
  const c10::FunctionSchema& schema = op.handle.schema();
  const py::object results = function(schema.name(), schema.overload_name(), arguments, device);
  if (py::isinstance<py::str>(results)) return results.cast<std::string>();
  stack.clear();
  for (const py::handle result : results) stack.push_back(ResultFromPython(result));
  return "";
}

}  // namespace

void BindComputing(py::module_& module) {
  module.def("set_compute_limit", SetComputeLimit);
  module.def("ask_to_fill_new_memory", AskToFillNewMemory);
  module.def("report_uncomputed", ReportUncomputed);
  module.def("next_host_generator",
             [](c10::DeviceIndex device) { return HostGeneratorFor(std::nullopt, device); });
  module.def("set_references", [](py::object run, std::vector<std::string> preferred,
                                  std::vector<std::string> preferred_for_halves) {
    // It lasts for the process, as the device does.
    const py::handle function = run.release();
    SetReferences({std::bind_front(RunReference, function), std::move(preferred),
                   std::move(preferred_for_halves)});
  });
}

}  // namespace dryrun::pytorch
