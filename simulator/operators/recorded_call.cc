#include <algorithm>

#include "absl/strings/numbers.h"
#include "simulator/operators/rules.h"

namespace dryrun {
namespace {

Value TensorList(const std::vector<TensorSpec>& tensors) {
  Value::List list;
  for (const TensorSpec& tensor : tensors) {
    if (tensor.element_bytes > 0) list.emplace_back(tensor);
  }
  return Value(std::move(list));
}

Value Flag(bool set) { return Value(set ? 1.0 : 0.0); }

}  // namespace

RecordedCall::RecordedCall(const Profile& card, const Records::Found& found,
                           const Operation& called)
    : profile(card),
      record(found.record),
      behaviour(*found.behaviour),
      operation(called),
      evaluator_(found.definitions, [this](absl::string_view name) { return Given(name); }) {}

// A name that nothing supplies is None, because overloads differ in their arguments.
Value RecordedCall::Given(absl::string_view name) {
  if (name == "inputs") return TensorList(operation.inputs);
  if (name == "outputs") return TensorList(operation.outputs);
  for (const auto& [argument, value] : operation.arguments) {
    if (argument == name) return value;
  }
  if (operation.arguments.empty()) {
    const std::vector<absl::string_view> names = Words(record.inputs());
    const auto index = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
    if (index < std::min(names.size(), operation.inputs.size())) {
      return Value(operation.inputs[index]);
    }
  }
  if (name == "name") return Value(operation.name);
  if (name == "named") return Flag(!operation.arguments.empty());
  if (name == "causal") return Flag(operation.causal);
  if (name == "promoted" && !operation.inputs.empty()) return Value(operation.inputs[0].dtype);
  return OfCard(name);
}

Value RecordedCall::OfCard(absl::string_view name) const {
  if (name == "chip") return Value(profile.chip());
  if (name == "soc_version") return Value(profile.soc_version());
  if (name == "cores") return Value(profile.cores());
  if (name == "vector_cores") return Value(profile.vector_cores());
  if (name == "bfloat16") return Flag(profile.bfloat16());
  if (name == "float64") return Flag(profile.float64());
  if (name == "fused_attention") return Flag(profile.fused_attention());
  if (name == "jit_compile") return Flag(profile.jit_compile());
  if (name == "internal_formats") return Flag(profile.internal_formats());
  if (name == "cann") return Value(profile.software().cann());
  if (double number = 0; name == "capability") {
    return Value(absl::SimpleAtod(profile.compute_capability(), &number) ? number : 0);
  }
  return {};
}

}  // namespace dryrun
