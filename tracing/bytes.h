// Byte counts, and their spelling for people.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace dryrun {

using Bytes = int64_t;

inline constexpr Bytes kKiB = 1024;
inline constexpr Bytes kMiB = 1024 * kKiB;
inline constexpr Bytes kGiB = 1024 * kMiB;

constexpr int64_t CeilDiv(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return CeilDiv(value, unit) * unit; }

// "61.79 GiB". As in PyTorch's messages, a unit starts just above its own size: 2^30 is
// "1024.00 MiB".
std::string FormatBytes(Bytes bytes);

// Reads "56GiB", "56 GB", "56g", "1.5t" or a plain count, in any case. GB is 10^9; GiB and a bare
// G are 2^30.
absl::StatusOr<Bytes> ParseBytes(absl::string_view text);

}  // namespace dryrun
