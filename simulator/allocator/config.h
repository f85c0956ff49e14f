// The settings of PYTORCH_NPU_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF that move memory.
#pragma once

#include <array>
#include <limits>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "tracing/bytes.h"

namespace dryrun {

class Profile;

inline constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();
inline constexpr Bytes kMinBlock = 512;
inline constexpr Bytes kLargestSmallBlock = kMiB;
inline constexpr Bytes kSmallSegment = 2 * kMiB;
inline constexpr Bytes kDefaultLargeSegment = 20 * kMiB;
// A block from this size up gets a segment of its own, rounded to kSegmentUnit.
inline constexpr Bytes kOwnSegmentFrom = 10 * kMiB;
inline constexpr Bytes kSegmentUnit = 2 * kMiB;

struct AllocatorConfig {
  Bytes request_pad = 0;
  Bytes max_split_size = kUnlimited;
  Bytes max_non_split_rounding = kDefaultLargeSegment;
  Bytes large_segment = kDefaultLargeSegment;
  // The deprecated segment_size_mb, which sets the expandable page alone.
  Bytes large_page = kDefaultLargeSegment;
  Bytes expandable_alignment = 0;
  bool records_own_stream = false;
  bool gigabyte_pages = false;
  bool expandable_segments = false;
  bool lazy_reclaim = false;
  // Fail at the memory fraction without emptying the cache first.
  bool reject_early = false;
  bool expandable_pinned_memory = false;
  double garbage_collection_threshold = 0;
  double memory_fraction = 1;
  // The addresses of one expandable segment, in bytes or as a share of the card. 0 is unset.
  double reserve_bytes = 0;
  double reserve_fraction = 0;
  // By the size's power of two, from 1 MiB up. 0 and 1 both mean plain rounding.
  std::array<int64_t, 16> power2_divisions{};
  std::string out_of_memory_text;

  Bytes BlockSize(Bytes request) const;
  Bytes SegmentSize(Bytes block_size) const;
  Bytes PageSize(bool small_pool) const;
  // What expandable_segments_reserve leaves to one segment, and so to one block.
  Bytes SegmentReserve(Bytes capacity) const;
};

// `text` is "key:value,key:value". Errors are worded as the card's software words them.
absl::StatusOr<AllocatorConfig> ParseAllocatorConfig(const Profile& profile,
                                                     absl::string_view text);

// The value of the card's own variable, or else of PYTORCH_ALLOC_CONF.
absl::StatusOr<std::string> AllocatorSettingsFromEnvironment(const Profile& profile);

}  // namespace dryrun
