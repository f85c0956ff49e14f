// Rounding, best fit, splitting, merging and the counters.
#include <array>

#include "tests/cpp/allocator_rig.h"

namespace dryrun {
namespace {

// Current, peak, allocated, freed.
using Counters = std::array<int64_t, 4>;
Counters Read(const Stat& stat) { return {stat.current, stat.peak, stat.allocated, stat.freed}; }

TEST(Allocator, OneRequestOnAnEmptyCard) {
  // Derived from the constants in torch_npu's and PyTorch's sources.
  struct Row {
    Bytes request, npu_allocated, npu_reserved_mib, cuda_allocated, cuda_reserved_mib;
  };
  for (const Row& row : std::vector<Row>{{4, 512, 2, 512, 2},
                                         {480, 512, 2, 512, 2},
                                         {481, 1024, 2, 512, 2},
                                         {512, 1024, 2, 512, 2},
                                         {kMiB - 32, 1'048'576, 2, 1'048'576, 2},
                                         {kMiB, 1'049'088, 20, 1'048'576, 2},
                                         {10 * kMiB, 10'486'272, 12, 10'485'760, 10},
                                         {19 * kMiB, 20'971'520, 20, 20'971'520, 20},
                                         {20 * kMiB, 20'972'032, 22, 20'971'520, 20},
                                         {32 * kMiB, 33'554'944, 34, 33'554'432, 32},
                                         {kGiB, 1'073'742'336, 1026, 1'073'741'824, 1024}}) {
    SCOPED_TRACE(row.request);
    Rig npu(kNpu);
    npu.Take(row.request);
    EXPECT_EQ(npu.allocated(), row.npu_allocated);
    EXPECT_EQ(npu.reserved(), row.npu_reserved_mib * kMiB);
    Rig cuda(kCuda);
    cuda.Take(row.request);
    EXPECT_EQ(cuda.allocated(), row.cuda_allocated);
    EXPECT_EQ(cuda.reserved(), row.cuda_reserved_mib * kMiB);
  }
}

TEST(Allocator, BestFitTakesTheSmallestHoleAndThenTheLowest) {
  Rig rig(kCuda);
  std::vector<Block*> holes;
  for (const Bytes size : {4096, 1024, 1024}) {
    holes.push_back(rig.Take(size));
    rig.Take(512);
  }
  const Address base = holes[0]->address;
  for (Block* hole : {holes[2], holes[0], holes[1]}) rig.Free(hole);
  EXPECT_EQ(rig.Take(1024)->address - base, 4096 + 512);
  EXPECT_EQ(rig.Take(1024)->address - base, 4096 + 512 + 1024 + 512);
  EXPECT_EQ(rig.Take(1024)->address, base);
}

TEST(Allocator, LargeBlockSplitsOnlyIfOverOneMiBRemains) {
  Rig rig(kCuda);
  rig.Cache({20 * kMiB});
  Block* whole = rig.Take(19 * kMiB);
  EXPECT_EQ(whole->size, 20 * kMiB);
  rig.Free(whole);
  EXPECT_EQ(rig.Take(19 * kMiB - 512)->size, 19 * kMiB - 512);
}

TEST(Allocator, MergesWithinASegmentAndNeverAcross) {
  Rig rig(kCuda);
  Block* first = rig.Take(6 * kMiB);
  Block* second = rig.Take(6 * kMiB);
  Block* third = rig.Take(8 * kMiB);
  rig.Cache({20 * kMiB});
  for (Block* block : {first, third, second}) rig.Free(block);
  rig.Take(40 * kMiB);
  rig.Take(20 * kMiB);
  rig.Take(20 * kMiB);
  EXPECT_THAT(rig.MiBOf(AllocatorAction::kSegmentAlloc), ElementsAre(20, 20, 40));
}

TEST(Allocator, SizeClassesAndStreamsShareNothing) {
  Rig rig(kCuda);
  rig.Cache({20 * kMiB});
  rig.Take(512);
  rig.Take(20 * kMiB, kSideStream);
  EXPECT_EQ(rig.reserved(), 42 * kMiB);
}

TEST(Allocator, OversizeBlocksAreNeitherSplitNorWasted) {
  Rig rig(kCuda, "max_split_size_mb:64");
  rig.Cache({100 * kMiB});
  EXPECT_EQ(rig.Take(30 * kMiB)->size, 30 * kMiB);   // 30 < 64 <= 100
  EXPECT_EQ(rig.Take(80 * kMiB)->size, 80 * kMiB);   // 100 >= 80 + 20
  EXPECT_EQ(rig.Take(82 * kMiB)->size, 100 * kMiB);  // 100 < 82 + 20
  EXPECT_EQ(rig.reserved(), 210 * kMiB);
  EXPECT_EQ(Read(rig.stats().oversize_allocations), (Counters{2, 2, 3, 1}));
  EXPECT_EQ(Read(rig.stats().oversize_segments), (Counters{2, 2, 2, 0}));
  EXPECT_EQ(rig.stats().max_split_size, 64 * kMiB);

  Rig lenient(kCuda, "max_split_size_mb:64,max_non_split_rounding_mb:22");
  lenient.Cache({100 * kMiB});
  EXPECT_EQ(lenient.Take(80 * kMiB)->size, 100 * kMiB);
}

TEST(Allocator, EveryStatistic) {
  Rig rig(kNpu);
  Block* first = rig.Take(1000);      // 1,536 of a 2 MiB segment
  Block* second = rig.Take(100);      // 512 more
  Block* large = rig.Take(4 * kMiB);  // of a 20 MiB segment
  constexpr Bytes kLarge = 4 * kMiB + 512;
  rig.Free(first);
  const AllocatorStats& stats = rig.stats();
  EXPECT_EQ(Read(stats.allocation.all), (Counters{2, 3, 3, 1}));
  EXPECT_EQ(Read(stats.allocation.small_pool), (Counters{1, 2, 2, 1}));
  EXPECT_EQ(Read(stats.active.large_pool), (Counters{1, 1, 1, 0}));
  EXPECT_EQ(Read(stats.segment.all), (Counters{2, 2, 2, 0}));
  EXPECT_EQ(Read(stats.allocated_bytes.small_pool), (Counters{512, 2048, 2048, 1536}));
  EXPECT_EQ(Read(stats.active_bytes.large_pool), (Counters{kLarge, kLarge, kLarge, 0}));
  EXPECT_EQ(Read(stats.requested_bytes.small_pool), (Counters{100, 1100, 1100, 1000}));
  // The hole before `second`, and the tail of each segment.
  EXPECT_EQ(Read(stats.inactive_split.all), (Counters{3, 3, 3, 0}));
  EXPECT_EQ(stats.inactive_split_bytes.all.current, 22 * kMiB - 512 - kLarge);

  rig.Free(second);
  rig.allocator.EmptyCache();
  EXPECT_EQ(Read(stats.reserved_bytes.all), (Counters{20 * kMiB, 22 * kMiB, 22 * kMiB, 2 * kMiB}));
  EXPECT_EQ(stats.inactive_split.small_pool.current, 0);
  EXPECT_EQ(stats.num_device_alloc, 2);
  EXPECT_EQ(stats.num_device_free, 1);
  EXPECT_EQ(stats.num_sync_all_streams, 1);
  EXPECT_EQ(stats.max_split_size, -1);

  rig.Free(large);
  rig.allocator.stats().ResetPeaks();
  EXPECT_EQ(Read(stats.allocation.all), (Counters{0, 0, 3, 3}));
  rig.allocator.stats().ResetAccumulated();
  EXPECT_EQ(Read(stats.reserved_bytes.large_pool), (Counters{20 * kMiB, 20 * kMiB, 0, 0}));
  EXPECT_EQ(stats.num_device_alloc, 0);
}

TEST(Allocator, AscendDriverReusesAReleasedAddress) {
  Driver driver(kGiB, /*reuses_addresses=*/true);
  const Address first = driver.TakeAddresses(2 * kMiB);
  driver.ReturnAddresses(first, 2 * kMiB);
  EXPECT_EQ(driver.TakeAddresses(20 * kMiB), first + 2 * kMiB);
  EXPECT_EQ(driver.TakeAddresses(2 * kMiB), first);
}

}  // namespace
}  // namespace dryrun
