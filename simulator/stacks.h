// Chooses the software stack of an Ascend card.
#pragma once

#include <span>

#include "simulator/card.h"
#include "simulator/profile.pb.h"

namespace dryrun {

// The chosen stack, after all the older ones that it builds on. `profiles_own` may be empty.
absl::StatusOr<std::span<const Stack* const>> StacksUpTo(const CardOptions& options,
                                                         absl::string_view profiles_own);

}  // namespace dryrun
