// One virtual card: its memory, its streams and the record of its peak. Not thread-safe; the
// Simulator that owns it serialises access.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/status/statusor.h"
#include "simulator/allocator/caching_allocator.h"
#include "simulator/card.h"
#include "simulator/ledger.h"
#include "simulator/timeline.h"
#include "simulator/traffic.h"

namespace dryrun {

class Analysis;
class DynamicPool;
class RankReport;
struct DynamicPoolConfig;

enum class OomPolicy : uint8_t {
  kReport,  // note the first failure, then serve every request to learn the full need
  kRaise,   // fail where the card would
};

// PyTorch's allocator, or one of the two parts of MindSpore's.
enum class Source : uint8_t { kCachingAllocator, kCommonPool, kPersistentPool };

// Where, and on whose behalf, work is issued.
struct Context {
  int device = 0;
  StreamId stream = StreamId::kDefault;
  Site site;
  // Overrides what the allocation's lifetime would imply.
  std::optional<Category> category;
  Source source = Source::kCachingAllocator;
  // A launch stands for part of an operator that the card has whole, and that has been checked.
  bool checked = false;
  // The program allows TF32 for this kind of kernel.
  bool tf32 = false;

  Seconds DurationOf(const Kernel& kernel) const {
    return tf32 && kernel.tf32_duration > 0 ? kernel.tf32_duration : kernel.duration;
  }
};

class Device {
 public:
  struct Options {
    int index = 0;
    AllocatorConfig allocator;
    OomPolicy oom = OomPolicy::kReport;
    // TASK_QUEUE_ENABLE=2.
    bool separate_workspaces = false;
    // In place of the profile's size for cuBLAS's workspace.
    std::optional<Bytes> blas_workspace;
    bool keeps_blas_workspace = true;
  };

  Device(Card card, const Options& options);
  ~Device();

  // Must precede any request from that source. What the pool's budget leaves of the card then
  // counts as outside the allocator.
  absl::Status StartDynamicPool(const DynamicPoolConfig& config);
  DynamicPool* dynamic_pool() { return dynamic_pool_.get(); }

  // Requires size > 0.
  absl::StatusOr<Allocation*> Allocate(Bytes size, const Context& context);
  void Free(Allocation* allocation);
  absl::Status Launch(const Kernel& kernel, const Context& context);
  // Takes the time of a copy to or from the host.
  void Copy(Bytes bytes, bool to_host, const Context& context);
  // The next product takes its workspace anew.
  void ReleaseBlasWorkspaces();
  void EnterPhase(Phase phase);
  void CompleteStep();
  void RestartSteps();

  // Memory that a library takes from the driver, past the allocator.
  absl::Status HoldOutside(Bytes size, const Context& context, absl::string_view purpose);
  void ReleaseOutside(Bytes size);

  // Requests go to the innermost pool begun and not yet ended.
  void BeginPool(PoolId pool) { active_pools_.push_back(pool); }
  void EndPool(PoolId pool) { std::erase(active_pools_, pool); }

  // A graph capture: launches are recorded and not run, and allocate from `pool`, which the graph
  // holds until it releases it.
  absl::Status BeginCapture(StreamId stream, PoolId pool);
  absl::Status EndCapture(StreamId stream);
  bool capturing() const { return capture_.has_value(); }
  // The collectives and copies that were captured since the last call.
  std::vector<Kernel> TakeCapturedTransfers() { return std::exchange(captured_transfers_, {}); }
  // Fails during a capture, where the host must not wait for the card.
  absl::Status CheckHostMayWait() const;

  CachingAllocator& allocator() { return allocator_; }
  Driver& driver() { return driver_; }
  Timeline& timeline() { return timeline_; }
  Ledger& ledger() { return ledger_; }
  Traffic& traffic() { return traffic_; }
  Analysis& analysis() { return *analysis_; }
  // Hears of every allocator event, if set.
  std::function<void(const AllocatorEvent&)>& on_event() { return on_event_; }
  Bytes ReservedBytes() const;
  Bytes peak_reserved_bytes() const { return peak_reserved_; }
  // Whether anything asked it for memory, with or without success.
  bool used() const { return peak_reserved_ > 0 || failure_.has_value(); }
  // The program was given an out-of-memory error, and has had a request served since the last one.
  bool recovered() const { return recovered_; }

  void Describe(RankReport& report) const;

 private:
  struct Failure {
    StackId stack;
    int64_t step;
    Phase phase;
    Bytes requested;
    std::string message;
  };

  absl::Status OutOfMemory(Bytes requested, const Context& context, const std::string& message);
  absl::Status UseWorkspace(Bytes size, const Context& context);
  absl::Status MakeRequests(const std::vector<Bytes>& requests, const Context& context);
  absl::Status EnsureBlasWorkspace(const Context& context);
  void ReleaseSeparateWorkspaces();
  void NotePeaks();

  const Card card_;
  const Options options_;
  Driver driver_;
  Timeline timeline_;
  CachingAllocator allocator_;
  std::unique_ptr<DynamicPool> dynamic_pool_;
  Ledger ledger_;
  Traffic traffic_;
  std::unique_ptr<Analysis> analysis_;
  std::function<void(const AllocatorEvent&)> on_event_;
  std::vector<PoolId> active_pools_;
  std::optional<std::pair<StreamId, PoolId>> capture_;
  std::vector<Kernel> captured_transfers_;
  // One grow-only block for each stream.
  absl::btree_map<StreamId, Bytes> separate_workspaces_;
  // By stream, and by whether backward's thread owns it.
  absl::btree_map<std::pair<StreamId, bool>, Allocation*> blas_workspaces_;
  Bytes outside_ = 0;
  Bytes peak_reserved_ = 0;
  Bytes peak_total_ = 0;
  std::optional<Failure> failure_;
  bool recovered_ = false;
};

}  // namespace dryrun
