// What a process of a job leaves for its supervisor, where Python cannot be relied on to run.
//
// The files are named `stem` with an ending:
//   .used    empty, and made at the first allocation
//   .last    the report, if a signal ended the process
//   .snapshot  with it, the allocator's snapshot if that is wanted
//   .status  the exit status, in decimal
#pragma once

#include <memory>
#include <string>

#include "simulator/simulator.h"

namespace dryrun::python {

// Asks a process that has used a card to leave its report and exit, whatever it is stuck in.
int CollectSignal();

// A forked child calls this again, with a stem of its own. From its first allocation on, the
// process also prints its progress.
void KeepLastWords(std::shared_ptr<Simulator> simulator, const std::string& stem,
                   bool with_snapshot);

}  // namespace dryrun::python
