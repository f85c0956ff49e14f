// What a card refuses: an operator's dtypes and limits.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "simulator/operators/rules.h"

namespace dryrun {
namespace {

bool IsForChip(absl::string_view chips, const Profile& profile) {
  return chips.empty() || std::ranges::count(Words(chips), profile.chip()) > 0;
}

std::vector<absl::string_view> DtypesIn(const Dtypes& takes, const Profile& profile) {
  std::vector<absl::string_view> dtypes;
  for (absl::string_view word : Words(takes.dtypes())) {
    if (word == "floats") word = "float32 float16 bfloat16";
    if (word == "ints") word = "int8 uint8 int16 int32 int64";
    if (word == "complex") word = "complex64 complex128";
    std::ranges::copy(Words(word), std::back_inserter(dtypes));
  }
  if (!profile.bfloat16()) std::erase(dtypes, "bfloat16");
  return dtypes;
}

// As CANN's own errors spell it, so that a search for one of those finds ours.
std::string CannDtype(absl::string_view dtype) {
  if (dtype == "float32") return "DT_FLOAT";
  return dtype == "float64" ? "DT_DOUBLE" : absl::StrCat("DT_", absl::AsciiStrToUpper(dtype));
}

const char* RemedyFor(absl::string_view dtype) {
  if (dtype == "float64") return "Use float32, or do this step on the CPU.";
  if (absl::StartsWith(dtype, "complex")) {
    return "Work on its real and imaginary parts (torch.view_as_real), or do this step on the CPU.";
  }
  return "Cast it to one of those, or do this step on the CPU.";
}

// " (aclnnAdd)", which a card's own error names. A record with several defines `cann_function`.
std::string CannFunction(RecordedCall& call) {
  if (call.profile.device_type() != "npu") return "";
  const Value chosen = call.Evaluate("cann_function");
  const std::vector<absl::string_view> names =
      Words(chosen.is_none() ? call.record.cann_name() : AsText(chosen));
  return names.empty() ? "" : absl::StrCat(" (aclnn", names[0], ")");
}

// "a, b or c".
std::string OneOf(const std::vector<absl::string_view>& words) {
  if (words.size() < 2) return absl::StrJoin(words, "");
  return absl::StrCat(absl::StrJoin(words.begin(), words.end() - 1, ", "), " or ", words.back());
}

void AddObjection(RecordedCall& call, const std::string& kind, absl::string_view limit,
                  absl::string_view remedy, bool documented, Kernel& kernel) {
  const std::string message =
      absl::StrCat(call.operation.name, CannFunction(call), " on ", call.profile.name(), " ", limit,
                   ".", remedy.empty() ? "" : " ", remedy);
  kernel.issues.push_back({.kind = kind, .message = message, .refused = !documented});
  if (!documented) kernel.support.Update(absl::FailedPreconditionError(message));
}

absl::string_view Described(absl::string_view name) {
  if (name == "promoted" || name == "inputs") return "its inputs";
  if (name == "result") return "its result";
  return name == "self" ? "its input" : name;
}

// Returns whether the list covers this call.
bool CheckList(const Dtypes& takes, RecordedCall& call, bool other_kernel, Kernel& kernel) {
  if (!IsForChip(takes.chips(), call.profile) || !call.Applies(takes.when())) return false;
  const std::vector<absl::string_view> accepted = DtypesIn(takes, call.profile);
  for (const absl::string_view name : Words(takes.of())) {
    for (const Value& value : Flatten(call.Evaluate(name))) {
      // Another overload may have a number of the same name.
      if (value.number() != nullptr) continue;
      const std::string& dtype = value.text() != nullptr ? *value.text() : AsTensor(value).dtype;
      if (std::ranges::count(accepted, dtype) > 0) continue;
      const bool on_npu = call.profile.device_type() == "npu";
      AddObjection(call, "dtype",
                   absl::StrCat(name == "result" ? "gives " : "takes ", Described(name), " as ",
                                OneOf(accepted), ", and not as ", dtype,
                                on_npu ? absl::StrCat(" (", CannDtype(dtype), ")") : ""),
                   RemedyFor(dtype), takes.documented() || other_kernel, kernel);
      return true;
    }
  }
  return true;
}

}  // namespace

void CheckDtypes(RecordedCall& call, Kernel& kernel) {
  // The lists are those of the prebuilt kernels, and a compiled one may take more.
  const bool other_kernel = kernel.legacy || call.Holds("compiled");
  bool listed = false;
  for (const Dtypes& takes : call.behaviour.takes()) {
    if (kernel.support.ok()) listed |= CheckList(takes, call, other_kernel, kernel);
  }
  const Value tensors = call.Evaluate("all_tensors");
  const int most = call.behaviour.most_dimensions();
  bool has_float64 = false;
  for (const Value& each : *tensors.list()) {
    const TensorSpec& tensor = AsTensor(each);
    has_float64 |= tensor.dtype == "float64";
    if (most > 0 && std::ssize(tensor.shape) > most && kernel.support.ok()) {
      AddObjection(call, "limit",
                   absl::StrCat("takes at most ", most, " dimensions, not ", tensor.shape.size()),
                   "Merge neighbouring dimensions first.", other_kernel, kernel);
      break;
    }
  }
  if (has_float64 && !listed && !call.profile.float64() && kernel.support.ok() &&
      !call.Holds("only_moves")) {
    kernel.issues.push_back({"float64", absl::StrCat("few kernels of ", call.profile.name(),
                                                     " accept float64; prefer float32")});
  }
}

void CheckLimit(const Limit& limit, RecordedCall& call, Kernel& kernel) {
  // A later limit may rely on an earlier one.
  if (!kernel.support.ok() || !IsForChip(limit.chips(), call.profile)) return;
  if (!call.Applies(limit.when()) || call.Holds(limit.holds())) return;
  AddObjection(call, limit.kind().empty() ? "limit" : limit.kind(), call.Fill(limit.message()),
               call.Fill(limit.remedy()), limit.documented(), kernel);
}

}  // namespace dryrun
