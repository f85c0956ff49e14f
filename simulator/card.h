// A kind of card: a checked Profile. Immutable, and so thread-safe.
//
// The accessors repeat what framework adapters need of the profile, so that they can be compiled
// without protobuf's headers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "simulator/kernel.h"
#include "simulator/operators/guess.h"
#include "tracing/bytes.h"

namespace dryrun {

class Profile;
class Records;

// A profile is a chip, under a software stack, under any overlays.
struct CardOptions {
  // Such as "cann-8.5". With none, the profile's own; else the one that goes with the packages
  // below; else the newest.
  std::string stack;
  // Profile files. Each goes over what comes before it, and its base is ignored.
  std::vector<std::string> overlays;
  // The installed releases, such as "2.7.1.post2" and "2.7.1".
  std::string torch_npu;
  std::string pytorch;
};

class Card {
 public:
  // A built-in name, in any case or as npu-smi prints it, or the path of a profile file.
  static absl::StatusOr<Card> Load(absl::string_view name_or_path);
  static absl::StatusOr<Card> Load(absl::string_view name_or_path, const CardOptions& options);
  static std::vector<Card> BuiltIn();

  const Profile& profile() const { return *profile_; }
  Bytes capacity() const { return capacity_; }
  Bytes runtime_overhead() const { return runtime_overhead_; }

  const std::string& name() const;
  bool is_cuda() const;
  bool has_fused_attention() const;
  // Such as 8.6; 0 on an NPU.
  double compute_capability() const;
  // These three read the operator's record.
  bool RunsAsOneKernel(absl::string_view operator_name) const;
  bool ChecksWhole(absl::string_view operator_name) const;
  GuessRule GuessRuleOf(absl::string_view operator_name) const;
  // PyTorch's name for what one of CANN's functions does: "InplaceAdds" gives "add_".
  static std::string OperatorOfCannFunction(absl::string_view cann_name);

  // What running `operation` means on this card.
  std::shared_ptr<const Kernel> Prepare(Operation operation) const;

 private:
  Card() = default;
  static absl::StatusOr<Card> FromProfile(const Profile& merged);

  std::shared_ptr<const Profile> profile_;
  std::shared_ptr<const Records> records_;
  Bytes capacity_ = 0;
  Bytes runtime_overhead_ = 0;
};

}  // namespace dryrun
