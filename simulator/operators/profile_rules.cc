// A profile's lists of operators, and its workspace rules that count elements.
#include <algorithm>

#include "simulator/operators/rules.h"

namespace dryrun {
namespace {

bool Applies(const WorkspaceRule& rule, const Operation& operation) {
  if (!ProfileLists(rule.operator_name(), operation.name)) return false;
  if (rule.only_element_bytes() != 0 &&
      (operation.inputs.empty() ||
       operation.inputs[0].element_bytes != rule.only_element_bytes())) {
    return false;
  }
  if (rule.only_grouped_heads_size() == 2) {
    const auto heads = [&](int position) {
      const auto index = static_cast<size_t>(rule.only_grouped_heads(position));
      const bool is_attention =
          index < operation.inputs.size() && operation.inputs[index].shape.size() == 4;
      return is_attention ? operation.inputs[index].shape[1] : 0;
    };
    if (heads(0) == heads(1)) return false;
  }
  return std::ranges::all_of(operation.inputs, [&rule](const TensorSpec& input) {
    const size_t rank = input.shape.size();
    return rank < 2 ||
           std::min(input.shape[rank - 1], input.shape[rank - 2]) >= rule.only_dimensions_from();
  });
}

Bytes TermBytes(const WorkspaceTerm& term, const Operation& operation) {
  const auto& tensors = term.has_output() ? operation.outputs : operation.inputs;
  const auto index = static_cast<size_t>(term.has_output() ? term.output() : term.input());
  if (index >= tensors.size()) return 0;
  return term.element_bytes() == 0 ? tensors[index].bytes()
                                   : tensors[index].elements() * term.element_bytes();
}

}  // namespace

bool ProfileLists(const google::protobuf::RepeatedPtrField<std::string>& patterns,
                  absl::string_view name) {
  return std::ranges::any_of(
      patterns, [name](absl::string_view pattern) { return NameMatches(pattern, name); });
}

std::optional<Bytes> ProfileWorkspace(const Profile& profile, const Operation& operation) {
  std::optional<Bytes> bytes;
  for (const WorkspaceRule& rule : profile.workspace()) {
    if (!Applies(rule, operation)) continue;
    bytes = rule.fixed_bytes();
    for (const WorkspaceTerm& term : rule.term()) *bytes += TermBytes(term, operation);
  }
  return bytes;
}

}  // namespace dryrun
