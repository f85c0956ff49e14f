// Finds the record of an operator: the built-in one over its bases, under a profile's. Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "simulator/operators/evaluator.h"
#include "simulator/profile.pb.h"

namespace dryrun {

// Of a record's fields that hold several names.
std::vector<absl::string_view> Words(absl::string_view text);
// A final * in `pattern` matches any ending.
bool NameMatches(absl::string_view pattern, absl::string_view name);

class Records {
 public:
  struct Found {
    OperatorRecord record;
    // The record's part for the profile's kind of card.
    const Behaviour* behaviour = nullptr;
    Definitions definitions;
  };

  explicit Records(std::shared_ptr<const Profile> profile) : profile_(std::move(profile)) {}

  // The result lasts as long as this does. An operator with no record gets the one called *.
  const Found& Find(absl::string_view name) const;
  // Much quicker, for what a record says itself. Null if there is none.
  const Behaviour* OwnBehaviour(absl::string_view name) const;

  // PyTorch's name for one of CANN's functions, or null.
  static const std::string* NameOfCannFunction(absl::string_view cann_name);
  // Whether every expression parses, and the base exists.
  static absl::Status Check(const OperatorRecord& record);

 private:
  const Behaviour& BehaviourOf(const OperatorRecord& record) const;

  const std::shared_ptr<const Profile> profile_;
  mutable std::mutex mutex_;
  mutable absl::node_hash_map<std::string, Found> found_;
};

}  // namespace dryrun
