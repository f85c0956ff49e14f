// How long a collective takes once all its ranks are ready. docs/step-time.md has the formulas.
#pragma once

#include <vector>

#include "simulator/card.h"
#include "simulator/traffic.h"

namespace dryrun {

// Where a group's ranks are, seen from one of them.
struct Placement {
  Placement(const Card& card, const std::vector<int>& ranks, int own_rank);

  int ranks;
  // In the same node, with this one.
  int neighbours;
};

// `bytes` is the larger of a rank's input and output. A send or a receive has a group of two.
Seconds CollectiveSeconds(const Card& card, Collective kind, Bytes bytes, Placement group);

}  // namespace dryrun
