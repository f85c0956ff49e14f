#include "simulator/replay/least_card.h"

#include <algorithm>

namespace dryrun {

Bytes LeastCard(Bytes lowest, int64_t effort, absl::FunctionRef<Attempt(Bytes)> attempt) {
  // Beyond all that an allocator accepts.
  constexpr Bytes kLargestCard = Bytes{1} << 61;
  for (Bytes capacity = lowest;;) {
    const Attempt result = attempt(capacity);
    if (result.served || capacity >= kLargestCard) return capacity;
    // Setting an attempt up costs about as much as this many events.
    effort -= result.work + 100;
    const Bytes stride = effort > 0 ? 1 : (capacity / 200) + 1;
    capacity = std::min(std::max(result.next_capacity, capacity + stride), kLargestCard);
  }
}

}  // namespace dryrun
