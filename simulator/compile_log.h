// Counts the compilations that a run would cause, and finds the shapes that keep causing them.
// It knows no compile times, because none are published. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "simulator/kernel.h"
#include "simulator/ledger.h"
#include "tracing/call_sites.h"

namespace dryrun {

class Compilations;

// What a graph compiler, such as torch.compile, did.
struct GraphCompilerEvent {
  enum class Kind : uint8_t { kGraph, kRecompile, kGraphBreak };

  Kind kind = Kind::kGraph;
  std::string location;
  std::string reason;
};

class CompileLog {
 public:
  // A launch that needs a compiled kernel: a compilation if its signature is new, else a hit.
  void Record(const std::shared_ptr<const Kernel>& kernel, const Site& site, Phase phase);
  void Record(GraphCompilerEvent event);
  void CompleteStep();
  // Everything so far becomes part of the first step.
  void RestartSteps();

  void Describe(Compilations& compilations) const;

 private:
  struct Counts {
    int64_t compiled = 0;
    int64_t hits = 0;
  };
  struct Compilation {
    std::shared_ptr<const Kernel> kernel;
    Site site;
    Phase phase;
    int64_t step;
    int64_t hits = 0;
  };

  void DescribeStorms(Compilations& compilations) const;
  bool CouldBeStorm(const std::vector<const Compilation*>& series) const;

  int64_t step_ = 1;
  Counts this_step_;
  absl::btree_map<int64_t, Counts> compiling_steps_;
  std::vector<Compilation> compilations_;
  absl::flat_hash_map<uint64_t, size_t> by_signature_;
  absl::flat_hash_map<StackId, Counts> by_stack_;
  std::vector<std::pair<GraphCompilerEvent, int64_t>> graph_events_;
};

}  // namespace dryrun
