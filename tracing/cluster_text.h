// The parts of the text report that concern a cluster. Each is empty for a lone card.
#pragma once

#include <string>

#include "tracing/report.pb.h"

namespace dryrun {

// Which ranks stand for which, and what each needs.
std::string RenderStandIns(const Report& report);
// A rank's collectives, and what it offloaded.
std::string RenderTraffic(const RankReport& rank);

}  // namespace dryrun
