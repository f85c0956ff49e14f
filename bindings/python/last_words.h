// A report for a process that native code has crashed.
#pragma once

#include <string>

namespace dryrun::python {

// On a fatal signal, prints the current Simulator's report, writes it to `json_path` if that is not
// empty, and exits with status 1.
void ReportOnCrash(const std::string& json_path);

}  // namespace dryrun::python
