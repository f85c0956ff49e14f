// How long a kernel takes on a card, from the work that its record gives and the card's fitted
// speeds. docs/step-time.md has the formulas, and docs/accuracy.md their error.
#pragma once

#include "simulator/card.h"

namespace dryrun {

Seconds KernelSeconds(const Card& card, const Operation& operation);

// Of a copy between the host and the card.
Seconds CopySeconds(const Card& card, Bytes bytes);

}  // namespace dryrun
