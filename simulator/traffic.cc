#include "simulator/traffic.h"

#include <algorithm>
#include <array>
#include <utility>

#include "simulator/ranks.h"
#include "tracing/report.pb.h"

namespace dryrun {

const char* NameOf(Collective collective) {
  return std::array{
      "all_gather", "all_reduce", "all_to_all",     "barrier", "broadcast", "gather",
      "recv",       "reduce",     "reduce_scatter", "scatter", "send"}[static_cast<size_t>(
      collective)];
}

Traffic::Group& Traffic::AddGroup(GroupSpec spec) {
  return groups_.emplace_back(Group{.spec = std::move(spec)});
}

void Traffic::NoteOffloaded(Bytes bytes_now) {
  peak_offloaded_ = std::max(peak_offloaded_, bytes_now);
}

void Traffic::Describe(RankReport& report) const {
  report.set_offloaded_host_bytes(peak_offloaded_);
  for (const Group& group : groups_) {
    GroupTraffic& entry = *report.add_groups();
    entry.set_name(group.spec.name);
    entry.set_backend(group.spec.backend);
    entry.set_size(static_cast<int>(group.spec.ranks.size()));
    entry.set_ranks(FormatRanks(group.spec.ranks));
    entry.set_buffer_bytes(group.buffer_bytes);
    for (const auto& [collective, tally] : group.tallies) {
      CollectiveTraffic& row = *entry.add_collectives();
      row.set_name(NameOf(collective));
      row.set_calls(tally.calls);
      row.set_bytes(tally.bytes);
      row.set_estimated_seconds(tally.seconds);
    }
  }
}

}  // namespace dryrun
