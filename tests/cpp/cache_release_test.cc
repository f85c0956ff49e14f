// What the allocator does when memory is short.
#include "tests/cpp/allocator_rig.h"

namespace dryrun {
namespace {

constexpr AllocatorAction kReleased = AllocatorAction::kSegmentFree;

TEST(CacheRelease, RetryReleasesWholeSegmentsLargePoolFirst) {
  Rig rig(kCuda, "", 100 * kMiB);
  rig.Take(2 * kMiB);
  rig.Cache({512, 30 * kMiB});
  EXPECT_NE(rig.Take(80 * kMiB), nullptr);
  EXPECT_THAT(rig.MiBOf(kReleased), ElementsAre(30, 2));
  EXPECT_EQ(rig.stats().num_alloc_retries, 1);
  EXPECT_EQ(rig.stats().num_ooms, 0);
  EXPECT_EQ(rig.Take(30 * kMiB), nullptr);
  EXPECT_EQ(rig.stats().num_alloc_retries, 2);
  EXPECT_EQ(rig.stats().num_ooms, 1);
}

TEST(CacheRelease, TheSmallestSufficientOversizeBlockGoesBeforeAnyRetry) {
  Rig rig(kCuda, "max_split_size_mb:40", 190 * kMiB);
  rig.Cache({20 * kMiB, 60 * kMiB, 100 * kMiB});
  EXPECT_NE(rig.Take(30 * kMiB), nullptr);
  EXPECT_THAT(rig.MiBOf(kReleased), ElementsAre(60));
  EXPECT_EQ(rig.stats().num_alloc_retries, 0);
}

TEST(CacheRelease, OtherwiseOversizeBlocksGoFromTheLargestDown) {
  Rig rig(kCuda, "max_split_size_mb:40", 160 * kMiB);
  rig.Cache({40 * kMiB, 50 * kMiB, 60 * kMiB});
  EXPECT_NE(rig.Take(100 * kMiB), nullptr);
  EXPECT_THAT(rig.MiBOf(kReleased), ElementsAre(60, 50));
  EXPECT_EQ(rig.stats().num_alloc_retries, 0);
}

TEST(CacheRelease, AWillingPoolLendsBeforeAnythingIsReleased) {
  for (const bool willing : {false, true}) {
    Rig rig(kCuda, "", 60 * kMiB);
    rig.allocator.RetainPool(PoolId{1}, {.use_on_oom = willing});
    rig.Free(rig.Take(40 * kMiB, StreamId::kDefault, PoolId{1}));
    rig.Cache({512});
    EXPECT_EQ(rig.Take(30 * kMiB) != nullptr, willing);
    EXPECT_EQ(rig.MiBOf(kReleased).empty(), willing);
  }
}

TEST(CacheRelease, TheFractionLimitsReservedMemory) {
  Rig rig(kCuda, "per_process_memory_fraction:0.5", 100 * kMiB);
  EXPECT_NE(rig.Take(50 * kMiB), nullptr);
  EXPECT_EQ(rig.Take(1), nullptr);
  rig.allocator.SetMemoryFraction(1);
  EXPECT_NE(rig.Take(1), nullptr);
}

TEST(CacheRelease, EarlyRejectionKeepsTheCache) {
  Rig rig(kNpu, "throw_on_npumalloc_oom:True", 100 * kMiB);
  rig.Cache({40 * kMiB});
  EXPECT_EQ(rig.Take(70 * kMiB), nullptr);
  EXPECT_EQ(rig.reserved(), 42 * kMiB);
  EXPECT_EQ(rig.stats().num_oom_rejections, 1);
}

// Frees segments of 30, 40 and 50 MiB one search apart, and then misses, at ages 3, 2 and 1.
std::vector<Bytes> Collected(const char* settings) {
  Rig rig(kCuda, settings, 1000 * kMiB);
  for (Block* block : {rig.Take(30 * kMiB), rig.Take(40 * kMiB), rig.Take(50 * kMiB)}) {
    rig.Free(block);
    const double fraction = rig.allocator.config().memory_fraction;
    // A search that misses, with collection off for all but the last.
    if (block->size != 50 * kMiB) rig.allocator.SetMemoryFraction(1);
    rig.Take(60 * kMiB);
    rig.allocator.SetMemoryFraction(fraction);
  }
  return rig.MiBOf(kReleased);
}

TEST(GarbageCollection, ReleasesBlocksOfAtLeastTheMeanAgeInPasses) {
  // 240 MiB are reserved at the miss. Against 225, the first pass is more than enough.
  EXPECT_THAT(Collected("garbage_collection_threshold:0.45,per_process_memory_fraction:0.5"),
              ElementsAre(30, 40));
  EXPECT_THAT(Collected("garbage_collection_threshold:0.3,per_process_memory_fraction:0.5"),
              ElementsAre(30, 40, 50));
}

TEST(GarbageCollection, NeedsAFractionAndAnExcess) {
  EXPECT_THAT(Collected("garbage_collection_threshold:0.1"), ElementsAre());
  EXPECT_THAT(Collected("garbage_collection_threshold:0.5,per_process_memory_fraction:0.5"),
              ElementsAre());
}

TEST(OutOfMemoryText, IsTheCardsOwn) {
  Rig rig(kNpu, "", 2 * kGiB);
  rig.Take(kGiB);
  EXPECT_EQ(rig.allocator.OutOfMemoryText(Unpadded(kGiB), 3),
            "NPU out of memory. Tried to allocate 1024.00 MiB (NPU 3; 2.00 GiB total capacity; "
            "1.00 GiB already allocated; 1.00 GiB current active; 1022.00 MiB free; 1.00 GiB "
            "reserved in total by PyTorch).If reserved memory is >> allocated memory try setting "
            "max_split_size_mb to avoid fragmentation.");
  rig.allocator.SetMemoryFraction(0.75);
  // Real cards ask for 386 MiB for a tensor of 384.
  EXPECT_THAT(rig.allocator.OutOfMemoryText(384 * kMiB, 0),
              AllOf(HasSubstr("allocate 386.00 MiB"), HasSubstr("free; 1.50 GiB allowed; 1.00")));
  EXPECT_THAT(Rig(kCuda).allocator.OutOfMemoryText(384 * kMiB, 0),
              StartsWith("CUDA out of memory. Tried to allocate 384.00 MiB. GPU 0 has a total"));
}

}  // namespace
}  // namespace dryrun
