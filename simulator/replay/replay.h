// What a real card's memory snapshot would have reserved on another card or under other settings.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "tracing/report.pb.h"
#include "tracing/trace.pb.h"

namespace dryrun {

// The allocator settings that are worth trying on any job. The first is the defaults.
inline constexpr std::array kAlternativeSettings = {
    "", "expandable_segments:True", "max_split_size_mb:128", "max_split_size_mb:512",
    "roundup_power2_divisions:4"};

struct ReplayOptions {
  // Default: a card of the kind whose allocator reproduces the snapshot best.
  std::optional<std::string> device;
  // Default: the recorded settings.
  std::optional<std::string> alloc_conf;
  // What the snapshot says of its own settings, if anything.
  std::string recorded_alloc_conf;
};

absl::StatusOr<Report> ReplaySnapshot(const Snapshot& snapshot, const ReplayOptions& options);

}  // namespace dryrun
