// Call stacks of C++ callers.
#pragma once

#include "tracing/call_sites.h"

namespace dryrun {

// Hashes the caller's return addresses. Symbols are looked up only when a frame is printed; source
// lines need line tables (-g1). Thread-safe.
StackId CaptureNativeStack();

}  // namespace dryrun
