// What one card sent and received, by group and collective. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "tracing/bytes.h"

namespace dryrun {

class RankReport;

enum class Collective : uint8_t {
  kAllGather,
  kAllReduce,
  kAllToAll,
  kBarrier,
  kBroadcast,
  kGather,
  kReceive,
  kReduce,
  kReduceScatter,
  kScatter,
  kSend,
};

// torch.distributed's name, such as "all_reduce".
const char* NameOf(Collective collective);

constexpr bool IsPointToPoint(Collective collective) {
  return collective == Collective::kSend || collective == Collective::kReceive;
}

struct GroupSpec {
  std::string name;
  std::string backend;
  // Global ranks, in the group's order.
  std::vector<int> ranks;
};

class Traffic {
 public:
  struct Tally {
    int64_t calls = 0;
    Bytes bytes = 0;
    double seconds = 0;
  };
  struct Group {
    GroupSpec spec;
    Bytes buffer_bytes = 0;
    std::map<Collective, Tally> tallies;
  };

  // The entry lasts as long as this object.
  Group& AddGroup(GroupSpec spec);
  void NoteOffloaded(Bytes bytes_now);

  void Describe(RankReport& report) const;

 private:
  std::deque<Group> groups_;
  Bytes peak_offloaded_ = 0;
};

}  // namespace dryrun
