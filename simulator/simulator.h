// The virtual cards of one process. Read this header first. Thread-safe.
//
//   std::shared_ptr<Simulator> simulator = Simulator::Create({.device = "910b4"}).value();
//   Allocation* weights = simulator->Allocate(16 * kGiB, {}).value();
//   simulator->Free(weights);
//   std::cerr << RenderText(simulator->MakeReport());
//
// It tracks sizes and never data. Framework adapters translate their calls into these and hold no
// allocator, warn-once or compile logic of their own.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "simulator/card.h"
#include "simulator/compile_log.h"
#include "simulator/device.h"
#include "simulator/evidence_log.h"
#include "simulator/release_traits.h"
#include "tracing/host_read_log.h"

namespace dryrun {

class KernelTrace;
class Report;
class Snapshot;
class TraceWriter;

struct SimulatorOptions {
  // See Card::Load.
  std::string device = "910b3";
  // Level 0 leaves memory out of the report and the verdict.
  int level = 1;
  OomPolicy oom = OomPolicy::kReport;
  // Limits on peak reserved memory, on guessed values and on compilations.
  std::optional<Bytes> budget;
  bool strict = false;
  std::optional<int64_t> max_compilations;
  int rank = 0;
  WarningSink warn = WriteToStandardError;
  // Headroom that a fit must leave.
  std::optional<Bytes> margin;
  // Whether a CUDA script is being moved to the NPU. Only the report's advice depends on it.
  bool transfer = false;
  CardOptions card;
  // List what the card would refuse, and carry on.
  bool report_refusals = false;
  bool fail_on_findings = false;
};

// How the program ended. Numbered as Report::Outcome.
enum class Outcome : uint8_t { kFinished, kStepLimit, kInterrupted, kFailed, kDiedOfOutOfMemory };

// What ends a step. Numbered as Report::StepKind.
enum class StepKind : uint8_t { kOptimizer, kMarked, kGeneratedToken, kForwardCall };

// Numbered as Note::Severity.
enum class Severity : uint8_t { kInfo, kCaveat, kWarning };

class Simulator {
 public:
  static constexpr int kMaxDevices = 16;

  static absl::StatusOr<std::shared_ptr<Simulator>> Create(SimulatorOptions options);
  ~Simulator();

  const Card& card() const { return card_; }
  HostReadLog& host_reads() { return host_reads_; }

  // Applies to the cards that have not been used yet.
  void SetReleaseTraits(ReleaseTraits traits);

  // A card comes up at its first use and reads its allocator's settings from the environment then.
  // ResourceExhausted is the card's out-of-memory error. Requires size > 0.
  absl::StatusOr<Allocation*> Allocate(Bytes size, const Context& context);
  void Free(Allocation* allocation);
  // `observer` is called, with no lock held, before each allocation.
  void set_allocation_observer(void (*observer)()) { allocation_observer_ = observer; }
  // Says what an allocation is, and whose, where its lifetime would mislead.
  void Tag(Allocation* allocation, Category category, ScopeId scope = ScopeId::kNone);

  // `kernel` must come from card().Prepare, and its outputs must be allocated already.
  absl::Status Launch(const std::shared_ptr<const Kernel>& kernel, const Context& context);

  // Only what the card says to such a call: its refusals and findings, and its compilation.
  absl::Status Check(const std::shared_ptr<const Kernel>& kernel, const Context& context);

  // Gives `visit` sole access to one card, for its streams, counters, pools and captures. It must
  // not call the Simulator.
  absl::Status WithDevice(int index, absl::FunctionRef<absl::Status(Device&)> visit);

  void SetPhase(Phase phase) {
    if (phase != phase_.load(std::memory_order_relaxed)) EnterPhase(phase);
  }
  Phase phase() const { return phase_; }
  void CompleteStep() { CompleteStep(StepKind::kOptimizer); }
  void CompleteStep(StepKind kind);
  // Takes back the steps so far, when what looked like inference turns out to precede training.
  void RestartSteps();
  // One call of an outermost module. `shapes` spells its inputs, which have `elements` in all.
  void RecordInputs(const std::string& module, const std::string& shapes, int64_t elements);

  // With this on, every new kernel signature is a compilation. It starts at the card's default.
  void set_jit_compile(bool on) { jit_compile_ = on; }
  bool jit_compile() const { return jit_compile_; }
  void set_internal_formats(bool allowed) { internal_formats_ = allowed; }
  bool internal_formats() const { return internal_formats_; }
  void Record(GraphCompilerEvent event);

  void AddIssue(const PortabilityIssue& issue, StackId stack);
  // A repeated note or diversion is listed once.
  void AddNote(const std::string& note) { AddNote("", Severity::kCaveat, note); }
  // `code` is a stable name for programs, such as "estimated_time".
  void AddNote(const std::string& code, Severity severity, const std::string& text);
  void AddDiversion(const std::string& action, const std::string& target);

  // Streams every later allocator event to `path`, in place of any earlier file.
  absl::Status StartTrace(const std::string& path);
  absl::Status StopTrace();
  // Streams every later kernel, on the estimated clock, to a file for Perfetto.
  absl::Status StartKernelTrace(const std::string& path);
  absl::Status StopKernelTrace();
  // Adds a History to the report of each card that has not been used yet.
  void KeepHistory();
  // The segments now, and the events since StartTrace if asked for.
  absl::Status TakeSnapshot(bool with_history, Snapshot& snapshot);

  struct Progress {
    int64_t steps = 0;
    int64_t launches = 0;
    Bytes peak_reserved = 0;
  };
  Progress progress();
  // Whether more steps like the last would show nothing new, and no model's inputs have varied.
  bool HasSettled();

  Report MakeReport(Outcome outcome = Outcome::kFinished, const std::string& error = "");

 private:
  struct IssueTally {
    int64_t count = 0;
    Bytes bytes = 0;
    bool refused = false;
  };

  struct InputTally {
    int64_t calls = 0;
    // Elements and shapes.
    std::pair<int64_t, std::string> smallest;
    std::pair<int64_t, std::string> largest;
  };

  Simulator(SimulatorOptions options, Card card);

  void EnterPhase(Phase phase);
  // These require mutex_.
  absl::StatusOr<AllocatorConfig> ReadAllocatorConfig() const;
  absl::Status EnsureDevice(int index);
  void ConnectTrace(int index);
  absl::Status Admit(const std::shared_ptr<const Kernel>& kernel, const Context& context);
  void Tally(const PortabilityIssue& issue, StackId stack);
  void DescribeMemory(Report& report);
  void DescribeIssues(Report& report) const;
  void DescribeInputs(Report& report) const;
  void AddNotes(Report& report) const;

  const SimulatorOptions options_;
  const Card card_;
  ReleaseTraits release_;
  HostReadLog host_reads_;
  std::atomic<Phase> phase_ = Phase::kSetup;
  std::atomic<void (*)()> allocation_observer_ = nullptr;
  std::atomic<bool> jit_compile_;
  std::atomic<bool> internal_formats_;

  // Not absl::Mutex: TSan cannot see into the system's uninstrumented Abseil.
  std::mutex mutex_;
  std::array<std::unique_ptr<Device>, kMaxDevices> devices_;
  std::unique_ptr<TraceWriter> trace_;
  std::unique_ptr<KernelTrace> kernel_trace_;
  bool keep_history_ = false;
  CompileLog compile_log_;
  int64_t steps_ = 0;
  StepKind step_kind_ = StepKind::kOptimizer;
  bool trained_ = false;
  absl::btree_map<std::string, InputTally> inputs_;
  int64_t launches_ = 0;
  EvidenceLog evidence_;
  absl::btree_map<std::tuple<StackId, std::string, std::string>, IssueTally> issues_;
  // Text to code and severity.
  absl::btree_map<std::string, std::pair<std::string, Severity>> notes_;
  absl::btree_set<std::pair<std::string, std::string>> diversions_;
};

}  // namespace dryrun
