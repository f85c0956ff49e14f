// Reads what an Operator is from its schema, tags and name.
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {
namespace {

bool IsOneOf(const std::string& name, std::initializer_list<absl::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

}  // namespace

Operator::Operator(const c10::OperatorHandle& operator_handle) : handle(operator_handle) {
  const c10::FunctionSchema& schema = handle.schema();
  name = schema.name().substr(schema.name().find("::") + 2);
  is_foreach = absl::StartsWith(name, "_foreach_");
  is_copy = name == "copy_";
  is_fill = name == "zero_" || (name == "fill_" && schema.overload_name() == "Scalar");
  is_embedding = name == "embedding";
  is_random = handle.hasTag(at::Tag::nondeterministic_seeded);
  pointwise = handle.hasTag(at::Tag::pointwise) || is_copy || name == "clone";
  guess = GetSimulator().card().GuessRuleOf(name);
  if (schema.returns().size() > 1) guess = WithIndices(guess);
  is_composite = handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                 GetSimulator().card().ChecksWhole(name);

  const bool in_place = absl::EndsWith(name, "_");
  const bool ignores_self =
      in_place &&
      (is_random || IsOneOf(name, {"copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_"}));
  for (size_t i = 0; i < schema.arguments().size() && i < 64; ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::AliasInfo* alias = argument.alias_info();
    // Batch norm updates its statistics without its schema saying so.
    const bool is_statistic =
        IsOneOf(name, {"native_batch_norm", "batch_norm_gather_stats_with_counts"}) &&
        absl::StartsWith(argument.name(), "running_");
    if (!is_statistic && (alias == nullptr || !alias->isWrite())) continue;
    written |= uint64_t{1} << i;
    if (argument.is_out() || (i == 0 && ignores_self)) overwritten |= uint64_t{1} << i;
  }
  floats_set_shapes =
      !(pointwise || is_foreach || in_place || absl::StartsWith(name, "npu_apply_"));
  const bool is_aten = absl::StartsWith(schema.name(), "aten::");
  runs_on_host = is_aten && handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) &&
                 (!is_random || schema.argumentIndexWithName("generator").has_value());
}

const c10::IValue* Operator::Find(c10::ArrayRef<c10::IValue> arguments,
                                  const char* argument_name) const {
  const std::optional<int> index = handle.schema().argumentIndexWithName(argument_name);
  return index ? &arguments[*index] : nullptr;
}

c10::OperatorHandle FindOperator(const std::string& qualified_name) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(qualified_name, '.');
  return c10::Dispatcher::singleton().findSchemaOrThrow(parts.first.c_str(), parts.second.c_str());
}

}  // namespace dryrun::pytorch
