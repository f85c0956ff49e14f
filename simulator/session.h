// The process's current Simulator, which tensors and framework adapters find here. Thread-safe.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "simulator/simulator.h"

namespace dryrun {

inline constexpr const char* kSimulationVariable = "MS_SIMULATION_LEVEL";

// Whether MS_SIMULATION_LEVEL is non-empty, "0" included. Read at each call.
bool SimulationEnabled();

// Sets MS_SIMULATION_LEVEL=1 and attaches a virtual card, unless one is attached already.
absl::Status SetSimulation(SimulatorOptions options = {});

// The same, but leaves the variable alone.
absl::Status AttachIfAbsent(SimulatorOptions options);

// Makes `simulator` current and says so on standard error, so that a leaked variable cannot fake a
// production job in silence. Returns the one it replaces.
std::shared_ptr<Simulator> Attach(std::shared_ptr<Simulator> simulator);
// Goes back to what Attach returned, silently.
void Detach(std::shared_ptr<Simulator> previous = nullptr);

// Null if none is attached.
std::shared_ptr<Simulator> CurrentSimulator();
// Changes whenever CurrentSimulator does, so that a hot path can keep its own copy.
uint64_t SessionGeneration();

// How adapters learn the caller's Site. Native stacks, unless a language binding sets its own.
using SiteSource = Site (*)();
void SetSiteSource(SiteSource source);
Site CurrentSite();

}  // namespace dryrun
