// The part of the text report that describes a serving engine.
#pragma once

#include <string>

#include "tracing/report.pb.h"

namespace dryrun {

std::string RenderServing(const Serving& serving);

}  // namespace dryrun
