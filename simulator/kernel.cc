// Makes a Kernel of an Operation, by its record.
#include "simulator/kernel.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "simulator/card.h"
#include "simulator/operators/rules.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

uint64_t Signature(const Operation& operation) {
  uint64_t hash = absl::HashOf(operation.name, operation.attributes, operation.inputs.size());
  for (const auto* tensors : {&operation.inputs, &operation.outputs}) {
    for (const TensorSpec& spec : *tensors) {
      hash = absl::HashOf(hash, spec.shape, spec.dtype, spec.format);
    }
  }
  return hash;
}

void ChooseRoute(RecordedCall& call, Kernel& kernel) {
  const Profile& profile = call.profile;
  const Behaviour& behaviour = call.behaviour;
  const std::string& name = call.operation.name;
  kernel.uses_blas = behaviour.uses_blas() || ProfileLists(profile.blas_operator(), name);
  kernel.legacy_if_internal_formats =
      behaviour.chooses_format() || ProfileLists(profile.format_choosing_operator(), name);
  const bool must_convert =
      std::ranges::any_of(call.operation.inputs, IsInternal, &TensorSpec::format) &&
      !behaviour.reads_internal_formats() &&
      !ProfileLists(profile.internal_format_operator(), name);
  kernel.legacy = must_convert || ProfileLists(profile.legacy_operator(), name) ||
                  call.Holds(behaviour.legacy_when());
  kernel.runs_on_host =
      ProfileLists(profile.cpu_fallback_operator(), name) || call.Holds(behaviour.host_when());
  if (kernel.runs_on_host) {
    kernel.issues.push_back(
        {"cpu_fallback", absl::StrCat(name, " has no kernel on ", profile.name(),
                                      " and will fall back to run on the CPU")});
  }
  if (ProfileLists(profile.unsupported_operator(), name)) {
    const std::string message =
        absl::StrCat("the operator ", name, " is not supported on ", profile.name());
    kernel.issues.push_back({.kind = "unsupported", .message = message, .refused = true});
    kernel.support = absl::UnimplementedError(message);
  }
}

void DescribeResults(RecordedCall& call, Kernel& kernel) {
  const std::string layout = AsText(call.Evaluate(call.behaviour.layout()));
  if (layout == "contiguous") kernel.layout = ResultLayout::kContiguous;
  if (layout == "channels_last") kernel.layout = ResultLayout::kChannelsLast;
  for (const ResultRule& rule : call.behaviour.result()) {
    if (!call.Applies(rule.when())) continue;
    ResultChange change{.index = static_cast<size_t>(rule.index()),
                        .on_side_stream = rule.on_side_stream(),
                        .staged = rule.staged()};
    if (!rule.shape().empty()) {
      std::ranges::transform(Flatten(call.Evaluate(rule.shape())),
                             std::back_inserter(change.shape.emplace()), AsSize);
    }
    if (!rule.dtype().empty()) change.dtype = AsText(call.Evaluate(rule.dtype()));
    if (!rule.format().empty()) {
      change.format = ValueOrThrow(FormatFromId(AsSize(call.Evaluate(rule.format()))));
    }
    kernel.result_changes.push_back(std::move(change));
  }
  if (const std::string& bytes = call.behaviour.side_stream_bytes(); !bytes.empty()) {
    kernel.side_stream_bytes = AsSize(call.Evaluate(bytes));
  }
}

// "LogSoftmax" gives "log_softmax".
std::string SnakeCase(absl::string_view name) {
  std::string result;
  for (size_t i = 0; i < name.size(); ++i) {
    if (i > 0 && absl::ascii_isupper(name[i]) && !absl::ascii_isupper(name[i - 1])) result += '_';
    result += absl::ascii_tolower(name[i]);
  }
  return result;
}

}  // namespace

bool Card::RunsAsOneKernel(absl::string_view operator_name) const {
  const Behaviour* own = records_->OwnBehaviour(operator_name);
  return (own != nullptr && own->one_kernel()) ||
         ProfileLists(profile_->whole_operator(), operator_name);
}

bool Card::ChecksWhole(absl::string_view operator_name) const {
  const Behaviour* own = records_->OwnBehaviour(operator_name);
  return own != nullptr && own->checked_whole();
}

GuessRule Card::GuessRuleOf(absl::string_view operator_name) const {
  return static_cast<GuessRule>(records_->Find(operator_name).record.guess());
}

std::string Card::OperatorOfCannFunction(absl::string_view cann_name) {
  const std::string* listed = Records::NameOfCannFunction(cann_name);
  const bool in_place = absl::ConsumePrefix(&cann_name, "Inplace");
  if (listed == nullptr) listed = Records::NameOfCannFunction(cann_name);
  const std::string name =
      listed != nullptr
          ? *listed
          : SnakeCase(absl::StripSuffix(absl::StripSuffix(cann_name, "Scalar"), "Tensor"));
  return in_place && !absl::EndsWith(name, "_") ? name + "_" : name;
}

std::shared_ptr<const Kernel> Card::Prepare(Operation operation) const {
  const bool named = !operation.arguments.empty();
  if (!named && absl::EndsWith(operation.name, "_") && !operation.inputs.empty()) {
    operation.inputs[0].written = true;
  }
  auto kernel = std::make_shared<Kernel>(Kernel{.signature = Signature(operation)});
  for (const auto* tensors : {&operation.inputs, &operation.outputs}) {
    for (const TensorSpec& tensor : *tensors) kernel->tensor_bytes += tensor.bytes();
  }
  RecordedCall call(*profile_, records_->Find(operation.name), operation);
  const auto attempt = [&](absl::FunctionRef<void(RecordedCall&, Kernel&)> apply) {
    try {
      apply(call, *kernel);
    } catch (const StatusError& error) {
      // A caller that names no arguments is expected to lack some.
      if (named && kernel->support.ok() && kernel->rule_error.empty()) {
        kernel->rule_error = error.what();
      }
    }
  };
  attempt(ChooseRoute);
  if (kernel->runs_on_host) {
    kernel->evidence = Evidence::kRead;
  } else {
    // Many kernels return before their checks if they have nothing to do.
    if (operation.inputs.empty() || operation.inputs[0].elements() > 0) {
      for (const Limit& limit : call.behaviour.limit())
        attempt(std::bind_front(CheckLimit, std::cref(limit)));
      attempt(CheckDtypes);
    }
    attempt(DescribeResults);
    attempt(SizeWorkspace);
  }
  kernel->has_workspace_evidence = kernel->evidence != Evidence::kUnknown;
  attempt(EstimateDuration);
  operation.arguments = {};
  kernel->operation = std::move(operation);
  return kernel;
}

}  // namespace dryrun
