// How long a kernel takes on a card, estimated from its peak rates: it is bound by arithmetic or
// by memory, whichever is slower. docs/step-time.md gives the error against real kernels.
#pragma once

#include "simulator/card.h"

namespace dryrun {

Seconds KernelSeconds(const Card& card, const Operation& operation);

}  // namespace dryrun
