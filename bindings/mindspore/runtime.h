// The state of the virtual CANN. It turns MindSpore's allocations, copies and kernels into calls
// on the current Simulator. There is one for the process, as there is one MindSpore. Thread-safe.
//
// MindSpore's own pool still runs, on a card without limit, and its addresses name the buffers
// here. Each request is repeated in the simulator's pool, which alone decides whether it fits.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "bindings/mindspore/values.h"
#include "simulator/allocator/dynamic_pool.h"
#include "simulator/simulator.h"

namespace dryrun::cann {

struct KernelCall {
  // CANN's name, without "aclnn".
  std::string name;
  std::vector<Operand> operands;
  // How many operands at the end are outputs. An aclnn call does not say.
  std::optional<size_t> output_count;
  bool compiles = false;
};

class Runtime {
 public:
  struct Settings {
    // MS_ALLOC_CONF.
    std::string alloc_conf;
    DynamicPoolConfig::Sizes sizes;
    std::string product_name;
    // The free memory that MindSpore's own pool is told of, for comparing the two pools.
    std::optional<Bytes> own_pool_limit;
    // False on MindSpore's worker threads, whose work goes to the last site seen on another.
    bool (*thread_has_site)() = nullptr;
  };

  // What a span of the program's time copied to the host.
  struct Reading {
    bool copied = false;
    bool guessed = false;
  };

  static Runtime& Get();

  void Configure(Settings settings);
  Settings settings();

  // ResourceExhausted is the card's out-of-memory error. `size` includes MindSpore's padding.
  absl::Status Allocate(Address address, Bytes size, bool persistent, StreamId stream);
  void Free(Address address);
  absl::Status Launch(const KernelCall& call);
  // Either side may be on the host.
  void Copy(void* destination, const void* source, Bytes size);
  void Fill(Address address, std::byte value, Bytes size);
  // A collective. No peer exists, so this rank gets back what it sent.
  void Receive(Address received, Address sent);
  // The program went on with a shape that depends on data.
  void GuessShape(const std::string& operation, const Shape& shape);

  // Between these, the calling thread's copies to the host are summed up rather than recorded.
  static void BeginReading();
  static Reading EndReading();
  void RecordRead(const std::string& operation, bool guessed, const std::string& value);

  void set_scope(ScopeId scope) { scope_ = scope; }
  // Call before and after work is handed to MindSpore's worker threads.
  void Synchronize();
  void Tag(Address address, Category category, ScopeId scope);
  // The number of the last kernel that used the buffer, or 0.
  int64_t LastUse(Address address);
  int64_t launches() const { return launches_; }
  int64_t persistent_allocations() const { return persistent_allocations_; }
  // Whether the latest request failed.
  bool out_of_memory() const { return out_of_memory_; }
  absl::Status WithPool(absl::FunctionRef<void(DynamicPool&)> visit);

 private:
  struct Buffer {
    // A tensor may outlive the run that it was made in.
    std::shared_ptr<Simulator> simulator;
    Allocation* allocation;
    StreamId stream;
    bool persistent;
    Contents contents;
    int64_t last_use = 0;
  };
  struct Location {
    Buffer* buffer = nullptr;
    Bytes offset = 0;
  };
  struct Read {
    StackId stack;
    std::string operation;
    bool guessed;
    std::string value;
  };

  // Must not hold mutex_: finding a site or giving a warning may wait for the interpreter.
  Site CallerSite();
  void Record(Read read);
  // These require mutex_.
  absl::StatusOr<std::shared_ptr<Simulator>> SimulatorWithPool() const;
  Location Find(Address address, Bytes size = 0);

  std::atomic<ScopeId> scope_ = ScopeId::kNone;
  std::atomic<StackId> last_stack_ = StackId::kUnknown;
  std::atomic<bool (*)()> thread_has_site_ = nullptr;
  std::atomic<int64_t> launches_ = 0;
  std::atomic<int64_t> persistent_allocations_ = 0;
  std::atomic<bool> out_of_memory_ = false;

  std::mutex mutex_;
  Settings settings_;
  absl::btree_map<Address, Buffer> buffers_;
  std::vector<Read> reads_by_workers_;
};

// Opaque handles lie above the host's addresses, and device addresses above both.
inline constexpr Address kFirstHandle = UnmappableRange(0);
inline constexpr Address kFirstDeviceAddress = UnmappableRange(1);

}  // namespace dryrun::cann
