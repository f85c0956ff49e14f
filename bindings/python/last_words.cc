#include "bindings/python/last_words.h"

#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <fstream>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tracing/report.h"
#include "tracing/trace.pb.h"

namespace dryrun::python {
namespace {

constexpr int kSecondsToReport = 10;
constexpr int kFirstProgressSeconds = 5;
constexpr int kLongestProgressSeconds = 30;
constexpr size_t kSignalStackBytes = size_t{1} << 20;

struct Testament {
  std::shared_ptr<Simulator> simulator;
  std::string stem;
  bool with_snapshot = false;
  // A child that native code forked has no testament of its own.
  pid_t process = getpid();
  time_t started = std::time(nullptr);
  std::atomic<bool> used = false;
  // Posted by a signal's handler, for the watcher.
  sem_t asked_to_stop{};
  std::atomic<int> stop_signal = 0;
};

// Never freed: exit handlers and signals use it to the last.
Testament* testament = nullptr;

bool IsOwn() { return testament->process == getpid(); }

void Leave(const char* ending, const std::string& content) {
  std::ofstream(testament->stem + ending, std::ios::binary) << content;
}

void LeaveReportAndTraces(Outcome outcome, const std::string& error) {
  Simulator& simulator = *testament->simulator;
  Leave(".last", simulator.MakeReport(outcome, error).SerializeAsString());
  Snapshot snapshot;
  if (testament->with_snapshot && simulator.TakeSnapshot(true, snapshot).ok()) {
    Leave(".snapshot", snapshot.SerializeAsString());
  }
  simulator.StopTrace().IgnoreError();
  simulator.StopKernelTrace().IgnoreError();
}

void DieOf(int signal) {
  std::signal(signal, SIG_DFL);
  kill(getpid(), signal);
}

void Handle(int signal, void (*handler)(int), unsigned flags) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags);
  sigaction(signal, &action, nullptr);
}

// Not async-signal-safe, and so a best effort: a second crash or the alarm ends the process.
void OnCrash(int signal) {
  if (IsOwn()) {
    std::signal(SIGALRM, SIG_DFL);
    alarm(kSecondsToReport);
    const std::string error =
        absl::StrCat(strsignal(signal), " in native code",
                     signal == SIGSEGV ? ", which may have read a virtual tensor's data" : "");
    LeaveReportAndTraces(Outcome::kFailed, error);
  }
  DieOf(signal);
}

// The interrupted thread may hold any lock, so the watcher makes the report.
void OnStop(int signal) {
  if (!IsOwn() || !testament->used) {
    DieOf(signal);
    return;
  }
  testament->stop_signal = signal;
  sem_post(&testament->asked_to_stop);
}

void PrintProgress() {
  const Simulator::Progress progress = testament->simulator->progress();
  WriteToStandardError(absl::StrFormat("dryrun: %d s, %d steps, %d operators, peak %s reserved\n",
                                       std::time(nullptr) - testament->started, progress.steps,
                                       progress.launches, FormatBytes(progress.peak_reserved)));
}

// Needs no interpreter, whose lock a hung program may hold.
void Watch() {
  int interval = kFirstProgressSeconds;
  timespec deadline{.tv_sec = std::time(nullptr) + interval};
  while (sem_timedwait(&testament->asked_to_stop, &deadline) != 0) {
    if (errno == EINTR) continue;
    PrintProgress();
    interval = std::min(2 * interval, kLongestProgressSeconds);
    deadline.tv_sec = std::time(nullptr) + interval;
  }
  const int signal = testament->stop_signal;
  const bool collected = signal == CollectSignal();
  LeaveReportAndTraces(
      Outcome::kInterrupted,
      collected ? "it was stopped" : absl::StrCat("it got the signal ", strsignal(signal)));
  DieOf(collected ? SIGKILL : signal);
}

void OnAllocation() {
  if (testament->used.load(std::memory_order_relaxed) || testament->used.exchange(true)) return;
  if (!IsOwn()) return;
  Leave(".used", "");
  std::thread(Watch).detach();
  Handle(CollectSignal(), OnStop, SA_RESTART);
  for (const int signal : {SIGTERM, SIGHUP}) {
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (before.sa_handler == SIG_DFL) Handle(signal, OnStop, SA_RESTART);
  }
}

void OnExit(int status, void* /*argument*/) {
  if (IsOwn()) Leave(".status", absl::StrCat(status));
}

}  // namespace

int CollectSignal() { return SIGRTMAX - 2; }

void KeepLastWords(std::shared_ptr<Simulator> simulator, const std::string& stem,
                   bool with_snapshot) {
  const bool is_forked = testament != nullptr;
  testament = new Testament{
      .simulator = std::move(simulator), .stem = stem, .with_snapshot = with_snapshot};
  sem_init(&testament->asked_to_stop, 0, 0);
  testament->simulator->set_allocation_observer(OnAllocation);
  if (is_forked) return;
  on_exit(OnExit, nullptr);
  // A handler needs a stack of its own to report that the program's has overflowed.
  static auto* const room = new std::vector<char>(kSignalStackBytes);
  const stack_t stack{.ss_sp = room->data(), .ss_size = room->size()};
  sigaltstack(&stack, nullptr);
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL}) {
    Handle(signal, OnCrash, SA_RESETHAND | SA_NODEFER | SA_ONSTACK);
  }
}

}  // namespace dryrun::python
