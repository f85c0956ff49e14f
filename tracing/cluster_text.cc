#include "tracing/cluster_text.h"

#include "absl/strings/str_format.h"
#include "tracing/bytes.h"

namespace dryrun {
namespace {

// The JSON report has the whole list.
std::string Shortened(const std::string& ranks) {
  constexpr size_t kLongest = 48;
  if (ranks.size() <= kLongest) return ranks;
  return ranks.substr(0, ranks.rfind(',', kLongest)) + ",...";
}

}  // namespace

std::string RenderStandIns(const Report& report) {
  if (report.cards() < 2 || report.ranks().empty()) return "";
  std::string text = absl::StrFormat("\n%d cards\n  %6s %12s  %-13s %s\n", report.cards(), "rank",
                                     "needs", "", "stands for ranks");
  for (const RankReport& rank : report.ranks()) {
    absl::StrAppendFormat(&text, "  %6d %12s  %-13s %s\n", rank.rank(),
                          FormatBytes(rank.peak_reserved_bytes() + rank.outside_allocator_bytes()),
                          rank.fits() ? "fits" : "does not fit", Shortened(rank.stands_for()));
  }
  return text;
}

std::string RenderTraffic(const RankReport& rank) {
  std::string text;
  if (rank.offloaded_host_bytes() > 0) {
    absl::StrAppendFormat(&text,
                          "\nState moved off the card needs %s of host memory for this rank\n",
                          FormatBytes(rank.offloaded_host_bytes()));
  }
  for (const GroupTraffic& group : rank.groups()) {
    absl::StrAppendFormat(&text, "\nGroup %s (%s, ranks %s)", group.name(), group.backend(),
                          Shortened(group.ranks()));
    if (group.buffer_bytes() > 0) {
      absl::StrAppendFormat(&text, ": %s of buffers in the runtime overhead",
                            FormatBytes(group.buffer_bytes()));
    }
    text += "\n";
    for (const CollectiveTraffic& row : group.collectives()) {
      absl::StrAppendFormat(&text, "  %12s  %8d x %s\n", FormatBytes(row.bytes()), row.calls(),
                            row.name());
    }
  }
  return text;
}

}  // namespace dryrun
