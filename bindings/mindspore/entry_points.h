// The virtual CANN: the C functions that MindSpore's Ascend plugin calls. A small generated library
// exports their names and asks here for the code; see python/dryrun/mindspore/cann_library.py.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"

namespace dryrun::cann {

// Null if the function has no code of its own.
void* FindEntryPoint(const char* name);
std::vector<std::string> EntryPointNames();

// For the files that define entry points.
class EntryPoints {
 public:
  template <typename Function>
  void Add(const char* name, Function* function) {
    by_name_[name] = reinterpret_cast<void*>(function);
  }
  const absl::flat_hash_map<std::string, void*>& by_name() const { return by_name_; }

 private:
  absl::flat_hash_map<std::string, void*> by_name_;
};

void AddOperatorCalls(EntryPoints& entry_points);
void AddInterceptions(EntryPoints& entry_points);
// Null unless `name` is a collective of MindSpore's HcclAdapter.
void* FindCollective(absl::string_view name);

// An aclError. MindSpore asks for the message next.
int ErrorCode(const absl::Status& status);

}  // namespace dryrun::cann
