// The text of a host-read warning.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "tracing/host_read_log.h"

namespace dryrun {

// Names the user's line, the value given, whether it is exact, and the mock call that settles it.
// The words "host read" stand once, on the first line: users count warnings by them.
std::string HostReadWarning(const HostReadLog::Read& read, absl::string_view value);

// A Python `mock` call that gives `value` in place of the read in `source_line` without running it.
std::string SuggestMock(absl::string_view source_line, absl::string_view value);

}  // namespace dryrun
