// Finds the smallest card that serves a series of requests.
//
// Bisection would be wrong. A larger card empties its cache later, and can fail on a layout that a
// smaller one never reaches. So the search climbs, to each next capacity that changes anything.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "tracing/bytes.h"

namespace dryrun {

// What came of serving the requests on one card, as far as the first failure.
struct Attempt {
  bool served = true;
  // The next larger capacity on which anything would go differently.
  Bytes next_capacity = 0;
  // How many events were played.
  int64_t work = 0;
};

// The first capacity from `lowest` up on which `attempt` is served, which is the last one tried.
// The search is exact until it has played `effort` events. Then it climbs by at least 0.5% at a
// time.
Bytes LeastCard(Bytes lowest, int64_t effort, absl::FunctionRef<Attempt(Bytes)> attempt);

}  // namespace dryrun
