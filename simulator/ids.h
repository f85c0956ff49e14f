// Handles that a Device gives out.
#pragma once

#include <cstdint>

namespace dryrun {

enum class StreamId : int64_t { kDefault = 0 };

// Memory set aside for a captured graph or a MemPool.
enum class PoolId : int64_t { kDefault = 0 };

}  // namespace dryrun
