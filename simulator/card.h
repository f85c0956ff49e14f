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
#include "tracing/bytes.h"

namespace dryrun {

class Profile;

class Card {
 public:
  // A built-in name, in any case or as npu-smi prints it, or the path of a profile file.
  static absl::StatusOr<Card> Load(absl::string_view name_or_path);
  static std::vector<Card> BuiltIn();

  const Profile& profile() const { return *profile_; }
  Bytes capacity() const { return capacity_; }
  Bytes runtime_overhead() const { return runtime_overhead_; }

  const std::string& name() const;
  bool is_cuda() const;
  bool has_fused_attention() const;
  bool RunsAsOneKernel(absl::string_view operator_name) const;

  // What running `operation` means on this card.
  std::shared_ptr<const Kernel> Prepare(Operation operation) const;

 private:
  Card() = default;
  static absl::StatusOr<Card> FromProfile(const Profile& profile);

  std::shared_ptr<const Profile> profile_;
  Bytes capacity_ = 0;
  Bytes runtime_overhead_ = 0;
};

}  // namespace dryrun
