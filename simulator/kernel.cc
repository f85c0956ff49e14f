// Applies a profile's operator rules to one Operation.
#include "simulator/kernel.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "simulator/card.h"
#include "simulator/profile.pb.h"
#include "simulator/roofline.h"

namespace dryrun {
namespace {

using Names = google::protobuf::RepeatedPtrField<std::string>;

bool Lists(const Names& patterns, absl::string_view name) {
  return std::ranges::any_of(patterns, [name](absl::string_view pattern) {
    return absl::ConsumeSuffix(&pattern, "*") ? absl::StartsWith(name, pattern) : name == pattern;
  });
}

bool Applies(const WorkspaceRule& rule, const Operation& operation) {
  if (!Lists(rule.operator_name(), operation.name)) return false;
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

void SizeWorkspace(const Profile& profile, Kernel& kernel) {
  const Operation& operation = kernel.operation;
  for (const WorkspaceRule& rule : profile.workspace()) {
    if (!Applies(rule, operation)) continue;
    kernel.has_workspace_evidence = true;
    kernel.workspace = rule.fixed_bytes();
    for (const WorkspaceTerm& term : rule.term()) kernel.workspace += TermBytes(term, operation);
  }
  const bool copies = profile.copies_strided_inputs()
                          ? !Lists(profile.strided_operator(), operation.name)
                          : Lists(profile.copying_operator(), operation.name);
  for (size_t i = 0; i < operation.inputs.size(); ++i) {
    const TensorSpec& input = operation.inputs[i];
    const bool is_factor = kernel.uses_blas && i + 2 >= operation.inputs.size();
    if (is_factor ? input.matrix_layout : !copies || input.contiguous) continue;
    kernel.workspace += RoundUp(input.bytes() + profile.allocator().request_pad_bytes(), 512);
  }
}

uint64_t Signature(const Operation& operation) {
  uint64_t hash = absl::HashOf(operation.name, operation.attributes, operation.inputs.size());
  for (const auto* tensors : {&operation.inputs, &operation.outputs}) {
    for (const TensorSpec& spec : *tensors) {
      hash = absl::HashOf(hash, spec.shape, spec.dtype, spec.format);
    }
  }
  return hash;
}

void FindIssues(const Profile& profile, Kernel& kernel) {
  const Operation& operation = kernel.operation;
  const auto uses = [&operation](absl::string_view dtype) {
    const auto has_it = [dtype](const TensorSpec& spec) { return spec.dtype == dtype; };
    return std::ranges::any_of(operation.inputs, has_it) ||
           std::ranges::any_of(operation.outputs, has_it);
  };
  if (!profile.bfloat16() && uses("bfloat16")) {
    kernel.issues.push_back({"bfloat16", absl::StrCat(profile.name(), " has no bfloat16")});
  }
  if (!profile.float64() && uses("float64")) {
    kernel.issues.push_back({"float64", absl::StrCat("few kernels of ", profile.name(),
                                                     " accept float64; prefer float32")});
  }
  if (kernel.runs_on_host) {
    kernel.issues.push_back(
        {"cpu_fallback", absl::StrCat(operation.name, " has no kernel on ", profile.name(),
                                      " and will fall back to run on the CPU")});
  }
  if (Lists(profile.unsupported_operator(), operation.name)) {
    kernel.support = absl::UnimplementedError(
        absl::StrCat("the operator ", operation.name, " is not supported on ", profile.name()));
  }
}

}  // namespace

bool Card::RunsAsOneKernel(absl::string_view operator_name) const {
  return Lists(profile_->whole_operator(), operator_name);
}

std::shared_ptr<const Kernel> Card::Prepare(Operation operation) const {
  const Profile& profile = *profile_;
  auto kernel = std::make_shared<Kernel>(Kernel{.operation = std::move(operation)});
  const Operation& described = kernel->operation;
  const bool reads_internal_format = std::ranges::any_of(
      described.inputs, [](const TensorSpec& input) { return IsInternal(input.format); });
  kernel->signature = Signature(described);
  kernel->uses_blas = Lists(profile.blas_operator(), described.name);
  kernel->runs_on_host = Lists(profile.cpu_fallback_operator(), described.name);
  kernel->legacy =
      Lists(profile.legacy_operator(), described.name) ||
      (reads_internal_format && !Lists(profile.internal_format_operator(), described.name));
  kernel->legacy_if_internal_formats = Lists(profile.format_choosing_operator(), described.name);
  kernel->duration = KernelSeconds(*this, described);
  if (kernel->runs_on_host) {
    kernel->has_workspace_evidence = true;
  } else {
    SizeWorkspace(profile, *kernel);
  }
  FindIssues(profile, *kernel);
  return kernel;
}

}  // namespace dryrun
