// Tests of tensors stand outside namespace dryrun, because its frames never count as the user's.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "simulator/session.h"
#include "tensor/mock.h"
#include "tensor/operators.h"
#include "tests/cpp/support.h"

namespace user {

using namespace dryrun;  // NOLINT(google-build-using-namespace)

class DryRun : public ::testing::Test {
 protected:
  DryRun() {
    ThrowIfError(SetSimulation({.warn = [this](absl::string_view text) {
      const std::scoped_lock lock(mutex_);
      warnings_.emplace_back(text);
    }}));
  }
  ~DryRun() override { Detach(); }

  static Report report() { return CurrentSimulator()->MakeReport(); }
  static Bytes allocated() {
    Bytes bytes = 0;
    ThrowIfError(CurrentSimulator()->WithDevice(0, [&](Device& device) {
      bytes = device.allocator().stats().allocated_bytes.all.current;
      return device.allocator().CheckInvariants();
    }));
    return bytes;
  }

  ScopedVariable level_{kSimulationVariable, nullptr};
  std::mutex mutex_;
  std::vector<std::string> warnings_;
};

}  // namespace user
