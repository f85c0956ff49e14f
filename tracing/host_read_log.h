// Records each time the host looks at a device tensor's value, and warns once per unique stack.
// Printing, parameter initialisation and exact reads inside installed libraries are recorded
// without a warning. Thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "tracing/call_sites.h"

namespace dryrun {

class Report;

using WarningSink = std::function<void(absl::string_view)>;

void WriteToStandardError(absl::string_view text);

class HostReadLog {
 public:
  struct Read {
    StackId stack;
    // What asked for the value: "item", "copy to host", "nonzero".
    absl::string_view operation;
    bool guessed;
  };

  explicit HostReadLog(WarningSink sink) : sink_(std::move(sink)) {}

  // `value` spells what the host was given. It is not called for a repeated read.
  void Record(const Read& read, absl::FunctionRef<std::string()> value);

  void AddTo(Report& report) const;

 private:
  struct Entry {
    int64_t count = 0;
    bool guessed = false;
    bool warned = false;
    std::string operation;
    std::string value;
  };

  const WarningSink sink_;
  mutable std::mutex mutex_;
  absl::btree_map<StackId, Entry> entries_;
};

}  // namespace dryrun
