// The counters behind memory_stats().
#pragma once

#include <algorithm>
#include <cstdint>

namespace dryrun {

struct Stat {
  int64_t current = 0;
  int64_t peak = 0;
  int64_t allocated = 0;
  int64_t freed = 0;

  void Add(int64_t amount) {
    current += amount;
    peak = std::max(peak, current);
    allocated += std::max<int64_t>(amount, 0);
    freed -= std::min<int64_t>(amount, 0);
  }
};

struct PooledStat {
  Stat all;
  Stat small_pool;
  Stat large_pool;

  void Add(bool small, int64_t amount) {
    all.Add(amount);
    (small ? small_pool : large_pool).Add(amount);
  }
};

struct AllocatorStats {
  PooledStat allocation;
  PooledStat segment;
  PooledStat active;
  PooledStat inactive_split;
  PooledStat allocated_bytes;
  PooledStat reserved_bytes;
  PooledStat active_bytes;
  PooledStat inactive_split_bytes;
  PooledStat requested_bytes;
  Stat oversize_allocations;
  Stat oversize_segments;
  int64_t num_alloc_retries = 0;
  int64_t num_ooms = 0;
  int64_t num_sync_all_streams = 0;
  int64_t num_device_alloc = 0;
  int64_t num_device_free = 0;
  int64_t num_oom_rejections = 0;
  // -1 when unlimited.
  int64_t max_split_size = -1;

  void ResetPeaks() {
    ForEachStat([](Stat& stat) { stat.peak = stat.current; });
  }

  void ResetAccumulated() {
    ForEachStat([](Stat& stat) { stat.allocated = stat.freed = 0; });
    num_alloc_retries = num_ooms = num_sync_all_streams = 0;
    num_device_alloc = num_device_free = num_oom_rejections = 0;
  }

 private:
  void ForEachStat(void (*visit)(Stat&)) {
    for (PooledStat* stat :
         {&allocation, &segment, &active, &inactive_split, &allocated_bytes, &reserved_bytes,
          &active_bytes, &inactive_split_bytes, &requested_bytes}) {
      visit(stat->all);
      visit(stat->small_pool);
      visit(stat->large_pool);
    }
    visit(oversize_allocations);
    visit(oversize_segments);
  }
};

}  // namespace dryrun
