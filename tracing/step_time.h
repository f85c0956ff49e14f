// A job's throughput, and where its step's time goes.
#pragma once

#include <string>

#include "tracing/report.pb.h"

namespace dryrun {

// Sets the report's throughput from its ranks' steps.
void SumUpSteps(Report& report);

// Empty if no step was timed.
std::string RenderStepTime(const Report& report);

}  // namespace dryrun
