#include "simulator/session.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tracing/native_stack.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

struct Session {
  std::mutex mutex;
  std::shared_ptr<Simulator> current;
};

// Never destroyed: tensors are freed during static destruction.
Session& GetSession() {
  static auto* const session = new Session;
  return *session;
}

std::atomic<uint64_t> generation = 1;
std::atomic<SiteSource> site_source = +[] { return Site{.stack = CaptureNativeStack()}; };

std::shared_ptr<Simulator> Replace(std::shared_ptr<Simulator> simulator) {
  Session& session = GetSession();
  const std::scoped_lock lock(session.mutex);
  ++generation;
  return std::exchange(session.current, std::move(simulator));
}

}  // namespace

bool SimulationEnabled() {
  return !absl::NullSafeStringView(std::getenv(kSimulationVariable)).empty();
}

absl::Status AttachIfAbsent(SimulatorOptions options) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (CurrentSimulator() != nullptr) return absl::OkStatus();
  absl::StatusOr<std::shared_ptr<Simulator>> simulator = Simulator::Create(std::move(options));
  if (simulator.ok()) Attach(*simulator);
  return simulator.status();
}

absl::Status SetSimulation(SimulatorOptions options) {
  DRYRUN_RETURN_IF_ERROR(AttachIfAbsent(std::move(options)));
  setenv(kSimulationVariable, "1", /*replace=*/1);
  return absl::OkStatus();
}

std::shared_ptr<Simulator> Attach(std::shared_ptr<Simulator> simulator) {
  WriteToStandardError(absl::StrCat("dryrun: simulating a virtual ", simulator->card().name(),
                                    "; nothing is really computed on it\n"));
  return Replace(std::move(simulator));
}

void Detach(std::shared_ptr<Simulator> previous) { Replace(std::move(previous)); }

std::shared_ptr<Simulator> CurrentSimulator() {
  Session& session = GetSession();
  const std::scoped_lock lock(session.mutex);
  return session.current;
}

uint64_t SessionGeneration() { return generation.load(std::memory_order_acquire); }

void SetSiteSource(SiteSource source) { site_source = source; }
Site CurrentSite() { return site_source.load(std::memory_order_relaxed)(); }

}  // namespace dryrun
