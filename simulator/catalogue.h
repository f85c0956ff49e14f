// The built-in data: cards and software stacks in cards/, and operators in records/. Each is parsed
// at its first use. Thread-safe.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "simulator/profile.pb.h"

namespace dryrun {

const Catalogue& BuiltInCards();
const Catalogue& BuiltInRecords();

// Protobuf's text format. The error names the line.
absl::Status ParseText(const std::string& text, google::protobuf::Message& message);

}  // namespace dryrun
