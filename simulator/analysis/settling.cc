#include "simulator/analysis/settling.h"

#include <utility>

#include "absl/hash/hash.h"

namespace dryrun {
namespace {

// A program that leaks never repeats a state.
constexpr size_t kMostStates = 1024;

}  // namespace

void SettlingDetector::Change(const Allocation& allocation, int64_t sign) {
  blocks_ += sign * absl::HashOf(allocation.address, allocation.size);
  requests_ = absl::HashOf(requests_, sign * allocation.block->requested);
}

void SettlingDetector::UseWorkspace(Bytes size) { requests_ = absl::HashOf(requests_, size); }

void SettlingDetector::CompleteStep(Bytes held) {
  ++steps_;
  if (requests_ != last_requests_ || states_.size() > kMostStates) states_ = {last_state_};
  alike_ = requests_ == last_requests_ ? alike_ + 1 : 1;
  last_requests_ = std::exchange(requests_, 0);
  last_state_ = absl::HashOf(blocks_, held);
  const bool repeats = !states_.insert(last_state_).second;
  // Among steps that vary, two may be alike by chance. So half of all must be.
  settled_ = repeats && alike_ >= 2 && 2 * alike_ >= steps_;
}

void SettlingDetector::RestartSteps() {
  steps_ = alike_ = 0;
  settled_ = false;
}

}  // namespace dryrun
