// Applies an operator's record to one call. The functions throw StatusError if an expression fails.
#pragma once

#include <string>

#include "simulator/kernel.h"
#include "simulator/operators/records.h"

namespace dryrun {

// One call, and the names that its record's expressions can use.
class RecordedCall {
 public:
  // All three must outlive it.
  RecordedCall(const Profile& card, const Records::Found& found, const Operation& called);

  Value Evaluate(absl::string_view text) { return evaluator_.Evaluate(text); }
  std::string Fill(absl::string_view text) { return evaluator_.Fill(text); }
  // An empty text is false for Holds, and true for Applies.
  bool Holds(absl::string_view text) { return !text.empty() && IsTrue(Evaluate(text)); }
  bool Applies(absl::string_view when) { return when.empty() || Holds(when); }

  const Profile& profile;
  const OperatorRecord& record;
  const Behaviour& behaviour;
  const Operation& operation;

 private:
  Value Given(absl::string_view name);
  Value OfCard(absl::string_view name) const;

  Evaluator evaluator_;
};

// Adds the issues that its dtypes give, or one of its limits does. Requires the kernel's route.
void CheckDtypes(RecordedCall& call, Kernel& kernel);
void CheckLimit(const Limit& limit, RecordedCall& call, Kernel& kernel);

// Sets the workspace, its requests and its evidence.
void SizeWorkspace(RecordedCall& call, Kernel& kernel);

// In roofline.cc.
void EstimateDuration(RecordedCall& call, Kernel& kernel);

// A profile can also say these things in the fields that it had before there were records.
bool ProfileLists(const google::protobuf::RepeatedPtrField<std::string>& patterns,
                  absl::string_view name);
std::optional<Bytes> ProfileWorkspace(const Profile& profile, const Operation& operation);

}  // namespace dryrun
