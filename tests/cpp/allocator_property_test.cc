// Seeded random use of the allocator, checked against its invariants and an independent tally.
#include <map>
#include <random>

#include "tests/cpp/allocator_rig.h"

namespace dryrun {
namespace {

class RandomProgram {
 public:
  RandomProgram(const char* card, const char* settings, int seed)
      : random_(seed), rig_(card, settings, (48 << seed % 6) * kMiB) {
    rig_.allocator.RetainPool(PoolId{1}, {.use_on_oom = true});
    rig_.allocator.RetainPool(PoolId{2}, {.no_split = true});
  }

  void Step() {
    const int64_t choice = Below(100);
    if (choice < 50 || live_.empty()) {
      Allocate();
    } else if (choice < 85) {
      const auto block = AnyBlock();
      rig_.Free(block->second);
      live_.erase(block);
    } else if (choice < 91) {
      rig_.allocator.RecordStream(AnyBlock()->second, StreamId{Below(3)});
    } else if (choice < 96) {
      rig_.timeline.Launch(StreamId{Below(3)}, 20e-6);
    } else if (choice < 98) {
      rig_.allocator.EmptyCache();
    } else {
      rig_.allocator.SetCapturing(Below(3) == 0);
    }
    ASSERT_OK(rig_.allocator.CheckInvariants());
    ASSERT_EQ(rig_.stats().allocation.all.current, std::ssize(live_));
    ASSERT_EQ(rig_.reserved(), rig_.driver.capacity() - rig_.driver.available());
    ASSERT_LE(rig_.reserved(), rig_.allocator.Limit().value_or(rig_.driver.capacity()) + Slack());
  }

  void GiveEverythingBack() {
    rig_.allocator.SetCapturing(false);
    for (const auto& [address, block] : live_) rig_.Free(block);
    rig_.allocator.ReleasePool(PoolId{1});
    rig_.allocator.ReleasePool(PoolId{2});
    rig_.allocator.EmptyCache();
    EXPECT_EQ(rig_.reserved(), 0);
    EXPECT_EQ(rig_.stats().requested_bytes.all.current, 0);
    EXPECT_EQ(rig_.stats().inactive_split.all.current, 0);
    EXPECT_EQ(rig_.stats().segment.all.current, 0);
    EXPECT_EQ(rig_.stats().oversize_segments.current, 0);
  }

 private:
  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  std::map<Address, Block*>::iterator AnyBlock() {
    return std::next(live_.begin(), Below(std::ssize(live_)));
  }

  // The fraction is tested against a segment's size, and whole pages can exceed that.
  Bytes Slack() const { return rig_.allocator.config().expandable_segments ? 20 * kMiB : 0; }

  void Allocate() {
    const Bytes size = 1 + Below(Bytes{1} << (8 + Below(19)));
    const StreamId stream{Below(4) == 0 ? Below(3) : 0};
    Block* block = rig_.Take(size, stream, PoolId{Below(6) == 0 ? Below(3) : 0});
    if (block == nullptr) return;
    ASSERT_GE(block->size, size + rig_.allocator.config().request_pad);
    ASSERT_EQ(block->address % 512, 0);
    ASSERT_EQ(block->pool->stream, stream);
    const auto [entry, is_new] = live_.emplace(block->address, block);
    const auto next = std::next(entry);
    ASSERT_TRUE(is_new);
    ASSERT_TRUE(entry == live_.begin() || std::prev(entry)->second->end() <= block->address);
    ASSERT_TRUE(next == live_.end() || block->end() <= next->first);
  }

  std::mt19937_64 random_;
  Rig rig_;
  std::map<Address, Block*> live_;
};

TEST(AllocatorProperties, InvariantsHoldUnderEverySetting) {
  int seed = 0;
  for (const auto& [card, settings] : std::vector<std::pair<const char*, const char*>>{
           {kNpu, ""},
           {kCuda, ""},
           {kNpu, "expandable_segments:True"},
           {kNpu, "expandable_segments:True,base_addr_aligned_kb:3,segment_size_mb:33"},
           {kNpu, "expandable_segments:True,page_size:1g"},
           {kCuda, "expandable_segments:True,max_split_size_mb:32"},
           {kCuda,
            "expandable_segments:True,garbage_collection_threshold:0.3,"
            "per_process_memory_fraction:0.7"},
           {kNpu, "max_split_size_mb:20"},
           {kNpu, "garbage_collection_threshold:0.4,per_process_memory_fraction:0.8"},
           {kNpu, "roundup_power2_divisions:[1:2,8:8,>:4],large_segment_size_mb:11"},
           {kNpu, "multi_stream_lazy_reclaim:True,throw_on_npumalloc_oom:True"}}) {
    for (int round = 0; round < 6; ++round, ++seed) {
      SCOPED_TRACE(absl::StrCat(card, " '", settings, "' seed ", seed));
      RandomProgram program(card, settings, seed);
      for (int step = 0; step < 300; ++step) ASSERT_NO_FATAL_FAILURE(program.Step()) << step;
      program.GiveEverythingBack();
    }
  }
}

}  // namespace
}  // namespace dryrun
