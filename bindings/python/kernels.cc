#include "bindings/python/kernels.h"

#include <pybind11/stl.h>

#include <array>

#include "simulator/links.h"
#include "simulator/operators/evaluator.h"

namespace dryrun::python {
namespace {

namespace py = pybind11;

TensorSpec ToTensorSpec(const py::dict& given) {
  const auto shape = given["shape"].cast<std::vector<int64_t>>();
  const auto dtype = given["dtype"].cast<std::string>();
  TensorSpec tensor{Shape(shape.begin(), shape.end()), dtype, SizeOfDtype(dtype)};
  if (!given.contains("strides")) return tensor;
  const auto strides = given["strides"].cast<std::vector<int64_t>>();
  if (strides.size() != shape.size()) throw py::value_error("a stride is needed for each size");
  tensor.SetStrides(strides);
  return tensor;
}

Value ToValue(py::handle given, std::vector<TensorSpec>& inputs) {
  if (given.is_none()) return {};
  if (py::isinstance<py::str>(given)) return Value(given.cast<std::string>());
  if (py::isinstance<py::dict>(given)) {
    return Value(inputs.emplace_back(ToTensorSpec(given.cast<py::dict>())));
  }
  if (!py::isinstance<py::sequence>(given)) return Value(given.cast<double>());
  Value::List list;
  for (const py::handle element : given) list.push_back(ToValue(element, inputs));
  return Value(std::move(list));
}

}  // namespace

py::dict PrepareKernel(const Simulator& simulator, const std::string& name,
                       const py::dict& arguments, const py::list& outputs) {
  Operation operation{name};
  for (const auto& [argument, value] : arguments) {
    operation.arguments.emplace_back(argument.cast<std::string>(),
                                     ToValue(value, operation.inputs));
  }
  for (const py::handle output : outputs) {
    operation.outputs.push_back(ToTensorSpec(output.cast<py::dict>()));
  }
  const std::shared_ptr<const Kernel> kernel = simulator.card().Prepare(std::move(operation));
  py::list issues;
  for (const PortabilityIssue& issue : kernel->issues) issues.append(issue.message);
  constexpr std::array kEvidence = {"exact", "read", "extrapolated", "unknown"};
  return py::dict(py::arg("workspace") = kernel->workspace,
                  py::arg("evidence") = kEvidence[static_cast<size_t>(kernel->evidence)],
                  py::arg("seconds") = kernel->duration,
                  py::arg("multiply_adds") = kernel->multiply_adds,
                  py::arg("bytes_moved") = kernel->bytes_moved, py::arg("issues") = issues,
                  py::arg("rule_error") = kernel->rule_error);
}

double TimeCollective(const Simulator& simulator, const std::string& name, Bytes bytes,
                      const std::vector<int>& ranks) {
  for (int number = 0; number <= static_cast<int>(Collective::kSend); ++number) {
    const auto kind = static_cast<Collective>(number);
    if (name != NameOf(kind)) continue;
    return CollectiveSeconds(simulator.card(), kind, bytes, {simulator.card(), ranks, ranks.at(0)});
  }
  throw py::value_error("no collective is called " + name);
}

}  // namespace dryrun::python
